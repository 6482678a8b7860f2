#include <fmt/core.h>
#include <fmt/printf.h>
#include <pullback/lm/chat/jinja/formatting.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/unicode.h>

#include <algorithm>
#include <array>
#include <ctime>

namespace pb::lm::jinja {
namespace {

/// Removes the first `count` bytes of `rest`, or all of them, and returns them.
std::string_view take(std::string_view& rest, std::size_t count) {
  const std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(taken.size());
  return taken;
}

/// `flags` holds what stands between the % and the conversion, such as "05.2".
std::string convert(std::string_view flags, std::string_view conversion, const Value& value) {
  if (flags.empty() && (conversion == "s" || conversion == "r")) return conversion == "s" ? value.str() : value.repr();
  const std::size_t point = std::min(flags.find('.'), flags.size());
  if (point <= 3 && flags.size() <= point + 3) {
    try {
      if (conversion == "f") return fmt::sprintf(text('%', flags, 'f'), value.as_real());
      if (conversion == "d" || conversion == "i") return fmt::sprintf(text('%', flags, "lld"), value.as_integer());
    } catch (const fmt::format_error&) {  // NOLINT(bugprone-empty-catch): refused below
    }
  }
  fail<InputError>("the format ", excerpt(text('%', flags, conversion)), " is not supported");
}

/// With every key a string, as JSON has them.
Value with_plain_keys(const Value& value, bool sorted) {
  if (value.is(Kind::list) || value.is(Kind::tuple)) {
    List items = value.as_list();
    for (Value& item : items) item = with_plain_keys(item, sorted);
    return Value(std::move(items));
  }
  if (!value.is(Kind::object)) return value;
  Members members;
  for (const auto& [key, member] : value.as_object()) {
    members.emplace_back(Value::of_key(key).str(), with_plain_keys(member, sorted));
  }
  if (sorted) std::ranges::sort(members, {}, &Members::value_type::first);
  return Value(std::move(members));
}

/// JSON writes a character beyond U+FFFF as a surrogate pair.
std::string json_escape(unsigned code) {
  if (code < 0x10000) return fmt::format("\\u{:04x}", code);
  return json_escape(0xD800 + ((code - 0x10000) >> 10)) + json_escape(0xDC00 + (code & 0x3FF));
}

}  // namespace

Value percent_format(std::string_view pattern, const Value& values) {
  const List list = values.is(Kind::tuple) ? values.as_list() : List{values};
  std::string out;
  std::size_t used = 0;
  while (out += take(pattern, pattern.find('%')), !take(pattern, 1).empty()) {
    if (pattern.starts_with('%')) {
      out += take(pattern, 1);
      continue;
    }
    Value value;
    if (pattern.starts_with('(')) {
      require<InputError>(values.as_object().size() <= 64, "formatting with more than 64 names is not supported");
      value = values[take(pattern, pattern.find(')')).substr(1)];
      take(pattern, 1);
    } else if (used < list.size()) {
      value = list[used++];
    } else {
      fail<InputError>("the format has too few values");
    }
    const std::string_view flags = take(pattern, pattern.find_first_not_of("0123456789.+- "));
    check_size(out.append(convert(flags, take(pattern, 1), value)).size());
  }
  require<InputError>(used == list.size() || values.is(Kind::object), "the format has too many values");
  return Value(std::move(out));
}

Value brace_format(std::string_view pattern, const List& positional, const Value& named) {
  require<InputError>(named.as_object().size() <= 64, "formatting with more than 64 names is not supported");
  std::string out;
  std::size_t next = 0;
  while (out += take(pattern, pattern.find_first_of("{}")), !pattern.empty()) {
    if (pattern.starts_with("{{") || pattern.starts_with("}}")) {
      out += take(pattern, 2)[0];
      continue;
    }
    require<InputError>(pattern[0] == '{' && pattern.find('}') != npos, "a format has a single brace");
    const std::string field(take(pattern, pattern.find('}')).substr(1));
    take(pattern, 1);
    Value value = named[field];
    if (field.size() < 6 && field.find_first_not_of("0123456789") == npos) {
      const std::size_t index = field.empty() ? next++ : std::stoul(field);
      require<InputError>(index < positional.size(), "the format has too few values");
      value = positional[index];
    } else if (value.is(Kind::undefined)) {
      fail<InputError>("the format field ", excerpt(field), " is not supported");
    }
    check_size(out.append(value.str()).size());
  }
  return Value(std::move(out));
}

Value to_json(const Value& value, bool ensure_ascii, const Value& indent, const Value& separators, bool sort_keys) {
  const bool indents = !indent.is_absent();
  const std::string margin = indents ? indentation(indent) : "";
  std::string comma = indents ? "," : ", ", colon = ": ";
  if (!separators.is_absent()) {
    require<InputError>(separators.as_list().size() == 2, "tojson takes two separators");
    comma = separators.as_list()[0].as_string();
    colon = separators.as_list()[1].as_string();
  }
  // The usual style, with one space for each level, is rewritten outside its strings.
  const std::string usual = dump_json(with_plain_keys(value, sort_keys), indents ? std::optional(1) : std::nullopt);
  if (!ensure_ascii && !indents && separators.is_absent()) return Value(usual);
  std::string out;
  bool quoted = false;
  for (std::string_view rest = usual; !rest.empty(); check_size(out.size())) {
    const std::string_view c = take_char(rest);
    quoted = quoted != (c == "\"");
    if (c == "\\") {
      out.append(c).append(take(rest, 1));
    } else if (!quoted && (c == "," || c == ":")) {
      out += c == "," ? comma : colon;
      if (rest.starts_with(' ')) take(rest, 1);
    } else if (!quoted && c == " ") {
      out += margin;
    } else {
      out += ensure_ascii && (c.size() > 1 || c == "\x7F") ? json_escape(first_char(c).code) : std::string(c);
    }
  }
  return Value(std::move(out));
}

std::string indentation(const Value& width) {
  if (width.is(Kind::string)) return width.as_string();
  require<InputError>(width.as_integer() <= 1024, "an indentation is wider than 1024");
  return std::string(std::max<std::int64_t>(width.as_integer(), 0), ' ');  // NOLINT(modernize-return-braced-init-list)
}

Value escape(const Value& value) {
  if (value.is_markup()) return value;
  constexpr std::string_view reserved = "&<>'\"";
  constexpr std::array entities{"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
  std::string out;
  for (const char c : value.str()) {
    const std::size_t at = reserved.find(c);
    at == npos ? out += c : out += entities[at];
  }
  return Value(std::move(out)).as_markup();
}

Value format_date(std::string_view date, const std::string& pattern) {
  std::tm day{};
  const std::string spelling(date);
  const char* end = strptime(spelling.c_str(), "%Y-%m-%d", &day);
  if (end == nullptr || *end != '\0') fail<InputError>("the date ", excerpt(date), " is not of the form 2026-12-31");
  day.tm_isdst = -1;  // no time zone, as in Python's `datetime.now()`
  std::array<char, 1024> out{};
  const std::size_t size = std::strftime(out.data(), out.size(), (pattern + '.').c_str(), &day);
  require<InputError>(size > 0, "a formatted date is longer than ", out.size(), " bytes");
  return Value(valid_utf8({out.data(), size - 1}));
}

}  // namespace pb::lm::jinja
