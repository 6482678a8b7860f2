// The filters of strings and numbers.
#include <fmt/core.h>
#include <pullback/lm/chat/jinja/builtins.h>
#include <pullback/lm/chat/jinja/formatting.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>
#include <charconv>
#include <cmath>

namespace pb::lm::jinja {
namespace {

/// The method of that name, on the subject as a string.
Value as_method(const Call& c, std::string_view name) {
  return (*find_method(Kind::string, name))(Value(c.self.str()), {c.bound}, c.budget);
}

Value or_default(const Call& c) {
  if (!c.self.is(Kind::undefined) && (c.self.truthy() || !c[1].truthy())) return c.self;
  return c[0].is(Kind::undefined) ? Value(std::string()) : c[0];
}

template <class Number>
std::optional<Number> parse_number(std::string_view spelling) {
  spelling = strip_left(strip_right(spelling));
  if (spelling.starts_with('+')) spelling.remove_prefix(1);
  Number number{};
  const auto [stop, error] = std::from_chars(spelling.data(), spelling.data() + spelling.size(), number);
  return error == std::errc() && stop == spelling.data() + spelling.size() ? std::optional(number) : std::nullopt;
}

std::optional<double> to_real(const Value& x) {
  if (x.is(Kind::string)) return parse_number<double>(x.as_string());
  if (x.is(Kind::digits)) return parse_number<double>(x.str());
  return x.is_number() || x.is(Kind::undefined) ? std::optional(x.as_real()) : std::nullopt;
}

Value as_float(const Call& c) {
  if (const std::optional<double> real = to_real(c.self)) return Value::real(*real);
  return c[0].is(Kind::undefined) ? Value::real(0) : c[0];
}

Value as_int(const Call& c) {
  if (c.self.is_integral()) return Value::integer(c.self.as_integer());
  if (const auto whole = parse_number<std::int64_t>(c.self.is(Kind::string) ? c.self.str() : "")) {
    return Value::integer(*whole);
  }
  const std::optional<double> real = to_real(c.self);
  if (!real || !std::isfinite(*real)) return c[0].is(Kind::undefined) ? Value::integer(0) : c[0];
  require<InputError>(std::abs(*real) < 0x1p63, "an integer does not fit in 64 bits");
  return Value::integer(static_cast<std::int64_t>(*real));
}

Value absolute(const Call& c) {
  if (!c.self.is_integral()) return Value::real(std::abs(c.self.as_real()));
  require<InputError>(c.self.as_integer() != INT64_MIN, "an integer does not fit in 64 bits");
  return Value::integer(std::abs(c.self.as_integer()));
}

Value rounded(const Call& c) {
  const std::int64_t places = c[0].is_absent() ? 0 : c[0].as_integer();
  require<InputError>(places >= 0 && places <= 100, "rounding to ", places, " places is not supported");
  const double x = c.self.as_real(), scale = std::pow(10.0, static_cast<double>(places));
  if (c[1].str() == "ceil") return Value::real(std::ceil(x * scale) / scale);
  if (c[1].str() == "floor") return Value::real(std::floor(x * scale) / scale);
  if (c.self.is_integral()) return Value::integer(c.self.as_integer());
  return Value::real(parse_number<double>(fmt::format("{:.{}f}", x, places)).value_or(x));
}

Value indent(const Call& c) {
  const std::string margin = c[0].is_absent() ? "    " : indentation(c[0]), all = c.self.as_string() + '\n';
  std::string indented;
  for (const std::string_view line : split_lines(all)) {
    const bool is_first = line.data() == all.data();
    if (!is_first) indented += '\n';
    if (is_first ? c[1].truthy() : c[2].truthy() || !line.empty()) indented += margin;
    check_size(indented.append(line).size());
  }
  return Value(std::move(indented));
}

/// Unlike the method, it starts a word only after a space, a hyphen or an opening bracket.
Value title(const Call& c) {
  c.budget.spend(c.self.bytes() / 4);
  return Value(change_case(c.self.str(), [](std::string_view before) {
    return before.find_first_of("-({[<") == 0 || strip_left(before).empty();
  }));
}

Value format(const Call& c) {
  const Value values = c.rest.named.empty() ? Value(c.rest.positional, Kind::tuple) : Value(c.rest.named);
  return percent_format(c.self.str(), values);
}

}  // namespace

std::span<const Builtin> text_filters() {
  static const std::vector<Builtin> filters{
      {"abs", {}, absolute},
      {"capitalize", {}, [](const Call& c) { return as_method(c, "capitalize"); }, keeps_markup},
      {"d", {"default_value", "boolean"}, or_default, glances},
      {"default", {"default_value", "boolean"}, or_default, glances},
      {"e", {}, [](const Call& c) { return escape(c.self); }},
      {"escape", {}, [](const Call& c) { return escape(c.self); }},
      {"float", {"default"}, as_float},
      {"format", {}, format, variadic},
      {"indent", {"width", "first", "blank"}, indent, keeps_markup},
      {"int", {"default"}, as_int},
      {"lower", {}, [](const Call& c) { return as_method(c, "lower"); }, keeps_markup},
      {"replace",
       {"old", "new", "count"},
       [](const Call& c) {
         return as_method({c.self, {Value(c[0].str()), Value(c[1].str()), c[2]}, {}, c.budget}, "replace");
       }},
      {"round", {"precision", "method"}, rounded},
      {"safe", {}, [](const Call& c) { return Value(c.self.str()).as_markup(); }},
      {"string", {}, [](const Call& c) { return Value(c.self.str()); }, keeps_markup},
      {"title", {}, title},
      {"tojson",
       {"ensure_ascii", "indent", "separators", "sort_keys"},
       [](const Call& c) { return to_json(c.self, c[0].truthy(), c[1], c[2], c[3].truthy()); }},
      {"trim", {"chars"}, [](const Call& c) { return as_method(c, "strip"); }, keeps_markup},
      {"upper", {}, [](const Call& c) { return as_method(c, "upper"); }, keeps_markup},
  };
  return filters;
}

}  // namespace pb::lm::jinja
