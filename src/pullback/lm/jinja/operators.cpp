#include <pullback/lm/jinja/operators.h>
#include <pullback/lm/jinja/strings.h>

#include <algorithm>
#include <array>

namespace pb::lm::jinja {
namespace {

bool contains(const Value& whole, const Value& part) {
  if (whole.is(Kind::string)) return find_text(whole.as_string(), part.as_string()) != std::string::npos;
  const List items = whole.iterate();
  return std::find(items.begin(), items.end(), part) != items.end();
}

template <class T>
Value compare(std::string_view op, const T& a, const T& b) {
  return Value::boolean(op == "<" ? a < b : op == "<=" ? a <= b : op == ">" ? a > b : a >= b);
}

Value integer_arithmetic(std::string_view op, std::int64_t a, std::int64_t b) {
  std::int64_t result = 0;
  bool overflow = false;
  if (op == "//" || op == "%") {
    require<InputError>(b != 0, "division by zero");
    overflow = a == INT64_MIN && b == -1;
    if (!overflow) {
      const std::int64_t round_down = a % b != 0 && (a < 0) != (b < 0) ? 1 : 0;
      result = op == "%" ? a % b + round_down * b : a / b - round_down;
    }
  } else {
    overflow = op == "+"   ? __builtin_add_overflow(a, b, &result)
               : op == "-" ? __builtin_sub_overflow(a, b, &result)
                           : __builtin_mul_overflow(a, b, &result);
  }
  require<InputError>(!overflow, "an integer does not fit in 64 bits");
  return Value::integer(result);
}

/// In Python these names give a bound method, which no value here can stand for.
void refuse_method(const Value& key) {
  constexpr std::array<std::string_view, 5> methods{"items", "keys", "values", "get", "copy"};
  if (key.is(Kind::string) && std::ranges::find(methods, key.as_string()) != methods.end()) {
    fail<InputError>("using the method ", key.as_string(), " without calling it is not supported");
  }
}

}  // namespace

Value binary(std::string_view op, const Value& a, const Value& b) {
  const bool strings = a.is(Kind::string) && b.is(Kind::string), numbers = a.is_number() && b.is_number();
  if (op == "==" || op == "!=") return Value::boolean((a == b) == (op == "=="));
  if (op == "in") return Value::boolean(contains(b, a));
  if (op == "~") return Value(a.str() + b.str());
  if (op[0] == '<' || op[0] == '>') {
    if (strings) return compare(op, a.as_string(), b.as_string());
    if (a.is_integral() && b.is_integral()) return compare(op, a.as_integer(), b.as_integer());
    if (numbers) return compare(op, a.as_real(), b.as_real());
  } else if (op == "+" && strings) {
    return Value(a.as_string() + b.as_string());
  } else if (op == "+" && a.is(Kind::list) && b.is(Kind::list)) {
    List both = a.as_list();
    both.insert(both.end(), b.as_list().begin(), b.as_list().end());
    return Value(std::move(both));
  } else if (op == "*" && a.is(Kind::string) && b.is_integral()) {
    const std::size_t count = a.truthy() ? std::clamp<std::int64_t>(b.as_integer(), 0, max_bytes + 1) : 0;
    check_size(count * a.bytes());
    std::string repeated;
    for (std::size_t i = 0; i < count; ++i) repeated += a.as_string();
    return Value(std::move(repeated));
  } else if (op != "/" && a.is_integral() && b.is_integral()) {
    return integer_arithmetic(op, a.as_integer(), b.as_integer());
  } else if (numbers && op != "//" && op != "%") {
    const double x = a.as_real(), y = b.as_real();
    require<InputError>(op != "/" || y != 0, "division by zero");
    return Value::real(op == "+" ? x + y : op == "-" ? x - y : op == "*" ? x * y : x / y);
  }
  fail<InputError>("the operator ", op, " does not take ", a.description(), " and ", b.description());
}

Value item(const Value& owner, const Value& key) {
  if (owner.is(Kind::undefined)) fail<InputError>("cannot read ", excerpt(key.str()), " of ", owner.description());
  if (owner.is(Kind::object) && key.is(Kind::string)) {
    if (Value member = owner[key.as_string()]; !member.is(Kind::undefined)) return member;
    refuse_method(key);
  } else if (key.is_integral() && (owner.is(Kind::list) || owner.is(Kind::tuple) || owner.is(Kind::string))) {
    const List chars = owner.is(Kind::string) ? owner.iterate() : List();
    const List& items = owner.is(Kind::string) ? chars : owner.as_list();
    const std::int64_t index = key.as_integer() + (key.as_integer() < 0 ? std::ssize(items) : 0);
    if (index >= 0 && index < std::ssize(items)) return items[index];
  }
  if (key.is(Kind::string)) return Value::undefined(key.as_string().substr(0, 64));
  return Value::undefined(key.is_integral() ? "item " + key.str() : "item");
}

Value attribute(const Value& owner, const Value& key) {
  if (owner.is(Kind::object)) refuse_method(key);
  return item(owner, key);
}

Value slice(const Value& owner, const Value& start, const Value& stop, const Value& step) {
  if (!owner.is(Kind::string) && !owner.is(Kind::list) && !owner.is(Kind::tuple)) {
    fail<InputError>("cannot slice ", owner.description());
  }
  const List items = owner.iterate();
  const std::int64_t size = std::ssize(items);
  const std::int64_t stride = step.is(Kind::none) ? 1 : std::clamp(step.as_integer(), -size - 1, size + 1);
  require<InputError>(stride != 0, "the step of a slice is zero");
  const std::int64_t low = stride > 0 ? 0 : -1, high = low + size;
  const auto bound = [&](const Value& index, std::int64_t fallback) {
    if (index.is(Kind::none)) return fallback;
    return std::clamp(index.as_integer() + (index.as_integer() < 0 ? size : 0), low, high);
  };
  const std::int64_t end = bound(stop, stride > 0 ? high : low);
  List kept;
  for (std::int64_t i = bound(start, stride > 0 ? low : high); stride > 0 ? i < end : i > end; i += stride) {
    kept.push_back(items[i]);
  }
  if (!owner.is(Kind::string)) return Value(std::move(kept), owner.kind());
  std::string joined;
  for (const Value& c : kept) joined += c.as_string();
  return Value(std::move(joined));
}

}  // namespace pb::lm::jinja
