// Jinja's tests, as in `x is defined`.
#include <pullback/lm/chat/jinja/builtins.h>
#include <pullback/lm/chat/jinja/operators.h>
#include <pullback/lm/text/strings.h>

namespace pb::lm::jinja {
namespace {

template <Kind... kinds>
Value is_any(const Call& c) {
  return Value::boolean((c.self.is(kinds) || ...));
}

/// The operator that these characters spell.
template <char... spelling>
Value compares(const Call& c) {
  return binary(std::string{spelling...}, c.self, c[0], c.budget);
}

Value leaves(const Call& c, const Value& divisor, int remainder) {
  return Value::boolean(binary("%", c.self, divisor, c.budget) == Value::integer(remainder));
}

Value passes_method(const Call& c, std::string_view method) {
  return (*find_method(Kind::string, method))(Value(c.self.str()), {}, c.budget);
}

}  // namespace

std::span<const Builtin> tests() {
  using enum Value::Kind;
  static const std::vector<Builtin> all{
      {"boolean", {}, is_any<boolean>, glances},
      {"callable", {}, is_any<undefined, function, loop>, glances},
      {"defined", {}, [](const Call& c) { return Value::boolean(!c.self.is(undefined)); }, glances},
      {"divisibleby", {"num"}, [](const Call& c) { return leaves(c, c[0], 0); }},
      {"even", {}, [](const Call& c) { return leaves(c, Value::integer(2), 0); }},
      {"false", {}, [](const Call& c) { return Value::boolean(c.self.is_same(Value::boolean(false))); }, glances},
      {"float", {}, is_any<real>, glances},
      {"in", {"seq"}, compares<'i', 'n'>},
      {"integer", {}, is_any<integer, digits>, glances},
      {"iterable", {}, is_any<undefined, string, list, tuple, view, generator, object>, glances},
      {"lower", {}, [](const Call& c) { return passes_method(c, "islower"); }},
      {"mapping", {}, is_any<object>, glances},
      {"none", {}, is_any<none>, glances},
      {"number", {}, is_any<boolean, integer, real, digits>, glances},
      {"odd", {}, [](const Call& c) { return leaves(c, Value::integer(2), 1); }},
      {"sameas", {"other"}, [](const Call& c) { return Value::boolean(c.self.is_same(c[0])); }, glances},
      {"sequence", {}, is_any<undefined, string, list, tuple, object>, glances},
      {"string", {}, is_any<string>, glances},
      {"true", {}, [](const Call& c) { return Value::boolean(c.self.is_same(Value::boolean(true))); }, glances},
      {"undefined", {}, is_any<undefined>, glances},
      {"upper", {}, [](const Call& c) { return passes_method(c, "isupper"); }},
      {"==", {"other"}, compares<'=', '='>},
      {"eq", {"other"}, compares<'=', '='>},
      {"equalto", {"other"}, compares<'=', '='>},
      {"!=", {"other"}, compares<'!', '='>},
      {"ne", {"other"}, compares<'!', '='>},
      {"<", {"other"}, compares<'<'>},
      {"lt", {"other"}, compares<'<'>},
      {"lessthan", {"other"}, compares<'<'>},
      {"<=", {"other"}, compares<'<', '='>},
      {"le", {"other"}, compares<'<', '='>},
      {">", {"other"}, compares<'>'>},
      {"gt", {"other"}, compares<'>'>},
      {"greaterthan", {"other"}, compares<'>'>},
      {">=", {"other"}, compares<'>', '='>},
      {"ge", {"other"}, compares<'>', '='>},
  };
  return all;
}

}  // namespace pb::lm::jinja
