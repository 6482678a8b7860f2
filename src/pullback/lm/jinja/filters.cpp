#include <pullback/lm/jinja/filters.h>
#include <pullback/lm/jinja/json.h>
#include <pullback/lm/jinja/operators.h>
#include <pullback/lm/jinja/strings.h>

#include <algorithm>

namespace pb::lm::jinja {
namespace {

using Self = const Value&;
using Arguments = const List&;

Value stripped(std::string_view string, const Value& argument, bool left, bool right) {
  std::optional<std::string_view> chars;
  if (!argument.is_absent()) chars = argument.as_string();
  if (left) string = strip_left(string, chars);
  return Value(std::string(right ? strip_right(string, chars) : string));
}

/// The pieces between the first `limit` separators; between all of them, if that is absent or negative.
List split(std::string_view string, const Value& separator, const Value& limit) {
  require<InputError>(separator.truthy(), "split without a separator is not supported");
  const std::int64_t most = limit.is_absent() ? -1 : limit.as_integer();
  List pieces;
  for (std::size_t from = 0;;) {
    const std::size_t to = std::ssize(pieces) == most ? string.npos : find_text(string, separator.as_string(), from);
    pieces.emplace_back(std::string(string.substr(from, to - from)));
    check_size(0, pieces.size());
    if (to == string.npos) return pieces;
    from = to + separator.bytes();
  }
}

Value join(const List& items, std::string_view separator) {
  std::string joined;
  for (const Value& item : items) {
    joined.append(&item == items.data() ? "" : separator).append(item.str());
    check_size(joined.size());
  }
  return Value(std::move(joined));
}

Value replace(Self x, Arguments a) {
  const std::string string = x.str(), old = a[0].str(), fresh = a[1].str();
  require<InputError>(!old.empty(), "replacing the empty string is not supported");
  std::string replaced;
  std::size_t from = 0;
  for (std::int64_t count = 0, most = a[2].is_absent() ? -1 : a[2].as_integer(); count != most; ++count) {
    const std::size_t to = find_text(string, old, from);
    if (to == std::string::npos) break;
    check_size(replaced.append(string, from, to - from).append(fresh).size());
    from = to + old.size();
  }
  return Value(replaced.append(string, from));
}

Value length(Self x, Arguments /*none*/) {
  require<InputError>(!x.is(Kind::generator), "a generator has no length");
  const std::size_t size = x.is(Kind::string) ? count_chars(x.as_string())
                           : x.is_sequence()  ? x.as_list().size()
                                              : x.iterate().size();
  return Value::integer(static_cast<std::int64_t>(size));
}

Value pairs(Self x, Kind kind) {
  List items;
  for (const auto& [key, value] : x.as_object()) items.emplace_back(List{Value(key), value}, Kind::tuple);
  return Value(std::move(items), kind);
}

Value to_json(Self x, Arguments a) {
  require<InputError>(!a[0].truthy(), "tojson with ensure_ascii is not supported");
  if (a[1].is_absent()) return Value(dump_json(x));
  return Value(dump_json(x, std::clamp<std::int64_t>(a[1].as_integer(), 0, max_bytes)));
}

/// The items that pass a test, or that fail it; with `key`, the test sees that member of each.
Value select(Self x, const Value& key, const Value& test, const Value& argument, bool passing) {
  require<InputError>(key.str().find('.') == std::string::npos, "a dotted attribute is not supported");
  const Builtin* builtin = test.is_absent() ? nullptr : &find_test(test.as_string());
  List kept;
  for (const Value& each : x.truthy() ? x.iterate() : List()) {
    const Value subject = key.is_absent() ? each : item(each, key);
    if ((builtin != nullptr ? builtin->call(subject, {argument}) : subject).truthy() == passing) kept.push_back(each);
  }
  return Value(std::move(kept), Kind::generator);
}

Value has_affix(Self x, const Value& affixes, bool start) {
  const std::string& string = x.as_string();
  return Value::boolean(std::ranges::any_of(
      affixes.is(Kind::tuple) ? affixes.as_list() : List{affixes},
      [&](Self affix) { return start ? string.starts_with(affix.as_string()) : string.ends_with(affix.as_string()); }));
}

template <Kind... kinds>
Value is_any(Self x, Arguments /*none*/) {
  return Value::boolean((x.is(kinds) || ...));
}

Value equals(Self x, Arguments a) { return Value::boolean(x == a[0]); }

const Builtin& find(const std::vector<Builtin>& table, std::string_view name, const char* what) {
  for (const Builtin& builtin : table) {
    if (builtin.name == name) return builtin;
  }
  fail<InputError>("the ", what, " ", excerpt(name), " is not supported");
}

}  // namespace

const Builtin& find_filter(std::string_view name) {
  static const std::vector<Builtin> filters{
      {"default",
       {"default_value", "boolean"},
       [](Self x, Arguments a) {
         if (!x.is(Kind::undefined) && (x.truthy() || !a[1].truthy())) return x;
         return a[0].is(Kind::undefined) ? Value(std::string()) : a[0];
       }},
      {"first", {}, [](Self x, Arguments) { return item(Value(x.iterate()), Value::integer(0)); }, true},
      {"items",
       {},
       [](Self x, Arguments) { return pairs(x.is(Kind::undefined) ? Value(Members()) : x, Kind::generator); }},
      {"join", {"d"}, [](Self x, Arguments a) { return join(x.iterate(), a[0].str()); }, true},
      {"last", {}, [](Self x, Arguments) { return item(Value(x.iterate()), Value::integer(-1)); }, true},
      {"length", {}, length},
      {"list", {}, [](Self x, Arguments) { return Value(x.iterate()); }, true},
      {"reject", {"test", "value"}, [](Self x, Arguments a) { return select(x, {}, a[0], a[1], false); }, true},
      {"rejectattr",
       {"key", "test", "value"},
       [](Self x, Arguments a) { return select(x, a[0], a[1], a[2], false); },
       true},
      {"replace", {"old", "new", "count"}, replace},
      {"select", {"test", "value"}, [](Self x, Arguments a) { return select(x, {}, a[0], a[1], true); }, true},
      {"selectattr",
       {"key", "test", "value"},
       [](Self x, Arguments a) { return select(x, a[0], a[1], a[2], true); },
       true},
      {"string", {}, [](Self x, Arguments) { return Value(x.str()); }},
      {"tojson", {"ensure_ascii", "indent"}, to_json},
      {"trim", {"chars"}, [](Self x, Arguments a) { return stripped(x.str(), a[0], true, true); }},
  };
  return find(filters, name, "filter");
}

const Builtin& find_test(std::string_view name) {
  using enum Value::Kind;
  static const std::vector<Builtin> tests{
      {"boolean", {}, is_any<boolean>},
      {"defined", {}, [](Self x, Arguments) { return Value::boolean(!x.is(undefined)); }},
      {"eq", {"value"}, equals},
      {"equalto", {"value"}, equals},
      {"false", {}, [](Self x, Arguments) { return Value::boolean(x.is(boolean) && !x.truthy()); }},
      {"float", {}, is_any<real>},
      {"integer", {}, is_any<integer, digits>},
      {"iterable", {}, is_any<undefined, string, list, tuple, generator, object>},
      {"mapping", {}, is_any<object>},
      {"none", {}, is_any<none>},
      {"number", {}, is_any<boolean, integer, real, digits>},
      {"sequence", {}, is_any<undefined, string, list, tuple, object>},
      {"string", {}, is_any<string>},
      {"true", {}, [](Self x, Arguments) { return Value::boolean(x.is(boolean) && x.truthy()); }},
      {"undefined", {}, is_any<undefined>},
  };
  return find(tests, name, "test");
}

const Builtin& find_method(std::string_view name) {
  static const std::vector<Builtin> methods{
      {"endswith", {"suffix"}, [](Self x, Arguments a) { return has_affix(x, a[0], false); }},
      {"get",
       {"key", "default"},
       [](Self x, Arguments a) {
         for (const auto& [key, value] : x.as_object()) {
           if (a[0].is(Kind::string) && key == a[0].as_string()) return value;
         }
         return a[1].is(Kind::undefined) ? Value::none() : a[1];
       }},
      {"items", {}, [](Self x, Arguments) { return pairs(x, Kind::tuple); }},
      {"keys", {}, [](Self x, Arguments) { return Value(Value(x.as_object()).iterate(), Kind::tuple); }},
      {"lstrip", {"chars"}, [](Self x, Arguments a) { return stripped(x.as_string(), a[0], true, false); }},
      {"replace", {"old", "new", "count"}, [](Self x, Arguments a) { return replace(Value(x.as_string()), a); }},
      {"rstrip", {"chars"}, [](Self x, Arguments a) { return stripped(x.as_string(), a[0], false, true); }},
      {"split", {"sep", "maxsplit"}, [](Self x, Arguments a) { return Value(split(x.as_string(), a[0], a[1])); }},
      {"startswith", {"prefix"}, [](Self x, Arguments a) { return has_affix(x, a[0], true); }},
      {"strip", {"chars"}, [](Self x, Arguments a) { return stripped(x.as_string(), a[0], true, true); }},
  };
  return find(methods, name, "method");
}

}  // namespace pb::lm::jinja
