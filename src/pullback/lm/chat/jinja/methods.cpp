// The methods of Python's strings, lists and dictionaries. The sandbox allows none that changes its object.
#include <pullback/lm/chat/jinja/builtins.h>
#include <pullback/lm/chat/jinja/formatting.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>

namespace pb::lm::jinja {
namespace {

Value string_of(std::string_view string) { return Value(std::string(string)); }
std::int64_t limit_of(const Value& limit) { return limit.is_absent() ? -1 : limit.as_integer(); }

/// For work that looks up each character.
const std::string& characters(const Call& c) {
  c.budget.spend(c.self.bytes() / 4);
  return c.self.as_string();
}

template <bool left, bool right>
Value strip(const Call& c) {
  std::optional<std::string_view> chars;
  if (!c[0].is_absent()) chars = c[0].as_string();
  const std::string_view rest = left ? strip_left(c.self.as_string(), chars) : c.self.as_string();
  return string_of(right ? strip_right(rest, chars) : rest);
}

/// The pieces between the first `most` separators, or between all if that is negative. By default, runs of spaces.
List split(std::string_view rest, const Value& separator, std::int64_t most) {
  List pieces;
  if (separator.is_absent()) {
    while (!(rest = strip_left(rest)).empty()) {
      std::string word(std::ssize(pieces) == most ? std::exchange(rest, {}) : "");
      while (!rest.empty() && !starts_with_space(rest)) word += take_char(rest);
      pieces.emplace_back(std::move(word));
      check_size(0, pieces.size());
    }
    return pieces;
  }
  require<InputError>(!separator.as_string().empty(), "the separator is empty");
  while (true) {
    const std::size_t to = std::ssize(pieces) == most ? npos : find_text(rest, separator.as_string());
    pieces.push_back(string_of(rest.substr(0, to)));
    check_size(0, pieces.size());
    if (to == npos) return pieces;
    rest.remove_prefix(to + separator.bytes());
  }
}

/// Splits the text written backwards.
List split_from_right(const Call& c, const Value& separator, std::int64_t most) {
  const Value mirrored = separator.is_absent() ? separator : Value(reversed(separator.as_string()));
  List pieces = split(reversed(characters(c)), mirrored, most);
  for (Value& piece : pieces) piece = Value(reversed(piece.as_string()));
  return {pieces.rbegin(), pieces.rend()};
}

template <bool from_right>
Value partition(const Call& c) {
  const Value separator(c[0].as_string()), nothing = string_of("");
  const List two = from_right ? split_from_right(c, separator, 1) : split(c.self.as_string(), separator, 1);
  if (two.size() == 2) return Value(List{two[0], separator, two[1]}, Kind::tuple);
  return Value(from_right ? List{nothing, nothing, c.self} : List{c.self, nothing, nothing}, Kind::tuple);
}

template <bool from_right>
Value find(const Call& c) {
  const List three = partition<from_right>(c).as_list();
  return Value::integer(three[1].truthy() ? static_cast<std::int64_t>(count_chars(three[0].as_string())) : -1);
}

Value join(std::string_view separator, const List& pieces) {
  std::string joined;
  for (const Value& piece : pieces) {
    check_size(joined.append(&piece == pieces.data() ? "" : separator).append(piece.as_string()).size());
  }
  return Value(std::move(joined));
}

Value replace(const Call& c) {
  const std::string &string = c.self.as_string(), &old = c[0].as_string();
  require<InputError>(!old.empty(), "replacing the empty string is not supported");
  const std::string fresh = (c.self.is_markup() ? escape(c[1]) : c[1]).as_string();
  std::string replaced;
  std::size_t from = 0;
  for (std::int64_t count = 0, most = limit_of(c[2]); count != most; ++count) {
    const std::size_t to = find_text(string, old, from);
    if (to == npos) break;
    check_size(replaced.append(string, from, to - from).append(fresh).size());
    from = to + old.size();
  }
  return Value(replaced.append(string, from));
}

template <bool start>
Value has_affix(const Call& c) {
  const std::string& string = c.self.as_string();
  return Value::boolean(std::ranges::any_of(c[0].is(Kind::tuple) ? c[0].as_list() : List{c[0]}, [&](const Value& x) {
    return start ? string.starts_with(x.as_string()) : string.ends_with(x.as_string());
  }));
}

template <bool start>
Value remove_affix(const Call& c) {
  const std::size_t size = has_affix<start>(c).truthy() ? c[0].as_string().size() : 0;
  return Value(c.self.as_string().substr(start ? size : 0, c.self.bytes() - size));
}

Value lines(const Call& c) {
  List all;
  for (const std::string_view line : split_lines(c.self.as_string())) all.push_back(string_of(line));
  return Value(std::move(all));
}

template <bool capitals>
Value has_case(const Call& c) {
  const std::string small = lower(characters(c)), large = upper(c.self.as_string());
  return Value::boolean(small != large && c.self.as_string() == (capitals ? large : small));
}

Value get(const Call& c) {
  c.budget.visit(c.self);
  const Value found = c[0].is_key() ? c.self[c[0].as_key()] : Value();
  return !found.is(Kind::undefined) ? found : c[1].is(Kind::undefined) ? Value::none() : c[1];
}

Value values(const Call& c) {
  List all;
  for (const auto& member : c.self.as_object()) all.push_back(member.second);
  return Value(std::move(all), Kind::view);
}

Value index(const Call& c) {
  const List& items = c.self.as_list();
  const auto found = std::find(items.begin(), items.end(), c[0]);
  require<InputError>(found != items.end(), "the item is not in the list");
  return Value::integer(found - items.begin());
}

}  // namespace

std::span<const Builtin> methods_of(Kind kind) {
  static const std::vector<Builtin> of_strings{
      {"capitalize",
       {},
       [](const Call& c) {
         return Value(change_case(characters(c), [](std::string_view before) { return before.empty(); }));
       },
       keeps_markup},
      {"count",
       {"sub"},
       [](const Call& c) { return Value::integer(std::ssize(split(characters(c), Value(c[0].as_string()), -1)) - 1); }},
      {"endswith", {"suffix"}, has_affix<false>, glances},
      {"find", {"sub"}, find<false>},
      {"format",
       {},
       [](const Call& c) { return brace_format(c.self.as_string(), c.rest.positional, Value(c.rest.named)); },
       variadic},
      {"isdigit",
       {},
       [](const Call& c) {
         return Value::boolean(c.self.truthy() && c.self.as_string().find_first_not_of("0123456789") == npos);
       }},
      {"islower", {}, has_case<false>},
      {"isspace",
       {},
       [](const Call& c) { return Value::boolean(c.self.truthy() && strip_left(c.self.as_string()).empty()); }},
      {"isupper", {}, has_case<true>},
      {"join", {"iterable"}, [](const Call& c) { return join(c.self.as_string(), c.budget.iterate(c[0])); }},
      {"lower", {}, [](const Call& c) { return Value(lower(characters(c))); }, keeps_markup},
      {"lstrip", {"chars"}, strip<true, false>, keeps_markup},
      {"partition", {"sep"}, partition<false>},
      {"removeprefix", {"prefix"}, remove_affix<true>, keeps_markup},
      {"removesuffix", {"suffix"}, remove_affix<false>, keeps_markup},
      {"replace", {"old", "new", "count"}, replace, keeps_markup},
      {"rfind", {"sub"}, find<true>},
      {"rpartition", {"sep"}, partition<true>},
      {"rsplit", {"sep", "maxsplit"}, [](const Call& c) { return Value(split_from_right(c, c[0], limit_of(c[1]))); }},
      {"rstrip", {"chars"}, strip<false, true>, keeps_markup},
      {"split",
       {"sep", "maxsplit"},
       [](const Call& c) { return Value(split(c.self.as_string(), c[0], limit_of(c[1]))); }},
      {"splitlines", {}, lines},
      {"startswith", {"prefix"}, has_affix<true>, glances},
      {"strip", {"chars"}, strip<true, true>, keeps_markup},
      {"title",
       {},
       [](const Call& c) {
         return Value(
             change_case(characters(c), [](std::string_view before) { return lower(before) == upper(before); }));
       },
       keeps_markup},
      {"upper", {}, [](const Call& c) { return Value(upper(characters(c))); }, keeps_markup},
  };
  static const std::vector<Builtin> of_objects{
      {"copy", {}, [](const Call& c) { return c.self; }, glances},
      {"get", {"key", "default"}, get, glances},
      {"items", {}, [](const Call& c) { return Value(pairs(c.self), Kind::view); }},
      {"keys", {}, [](const Call& c) { return Value(c.self.iterate(), Kind::view); }},
      {"values", {}, values},
  };
  static const std::vector<Builtin> of_lists{
      {"copy", {}, [](const Call& c) { return c.self; }, glances},
      {"count",
       {"value"},
       [](const Call& c) {
         return Value::integer(std::count(c.self.as_list().begin(), c.self.as_list().end(), c[0]));
       }},
      {"index", {"value"}, index},
  };
  switch (kind) {
    case Kind::string: return of_strings;
    case Kind::object: return of_objects;
    case Kind::list:
    case Kind::tuple: return of_lists;
    default: return {};
  }
}

}  // namespace pb::lm::jinja
