#include <pullback/lm/chat/jinja/formatting.h>
#include <pullback/lm/chat/jinja/operators.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>
#include <cmath>

namespace pb::lm::jinja {
namespace {

bool contains(const Value& whole, const Value& part) {
  if (whole.is(Kind::string)) return find_text(whole.as_string(), part.as_string()) != std::string::npos;
  if (whole.is(Kind::object)) return part.is_key() && !whole[part.as_key()].is(Kind::undefined);
  return !whole.is(Kind::undefined) && std::count(whole.as_list().begin(), whole.as_list().end(), part) > 0;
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
  } else if (op == "**") {
    result = 1;
    // Only the powers of 0, 1 and -1 get beyond 64 factors, and they repeat.
    for (b = std::min(b, 64 + b % 2); b > 0 && !overflow; --b) overflow = __builtin_mul_overflow(result, a, &result);
  } else {
    overflow = op == "+"   ? __builtin_add_overflow(a, b, &result)
               : op == "-" ? __builtin_sub_overflow(a, b, &result)
                           : __builtin_mul_overflow(a, b, &result);
  }
  require<InputError>(!overflow, "an integer does not fit in 64 bits");
  return Value::integer(result);
}

Value real_arithmetic(std::string_view op, double x, double y) {
  if (op == "+" || op == "-" || op == "*") return Value::real(op == "+" ? x + y : op == "-" ? x - y : x * y);
  if (op == "**") return Value::real(std::pow(x, y));
  require<InputError>(y != 0, "division by zero");
  if (op == "/") return Value::real(x / y);
  double remainder = std::fmod(x, y);
  if (remainder != 0 && (remainder < 0) != (y < 0)) remainder += y;
  return Value::real(op == "%" ? remainder : std::round((x - remainder) / y));
}

bool is_indexed(const Value& x) { return x.is(Kind::list) || x.is(Kind::tuple); }

Value repeat(const Value& x, std::int64_t times, Budget& budget) {
  const std::size_t count = x.truthy() ? std::clamp<std::int64_t>(times, 0, max_bytes + 1) : 0;
  check_size(count * x.bytes(), is_indexed(x) ? count * x.as_list().size() : 0);
  budget.spend(count / 16);
  if (x.is(Kind::string)) {
    std::string repeated;
    for (std::size_t i = 0; i < count; ++i) repeated += x.as_string();
    return Value(std::move(repeated));
  }
  List repeated;
  for (std::size_t i = 0; i < count; ++i) repeated.insert(repeated.end(), x.as_list().begin(), x.as_list().end());
  return Value(std::move(repeated), x.kind());
}

Value arithmetic(std::string_view op, const Value& a, const Value& b, Budget& budget) {
  const auto repeats = [](const Value& x) { return x.is(Kind::string) || is_indexed(x); };
  if (op == "~") return Value(a.str() + b.str());
  if (op == "+" && a.is(Kind::string) && b.is(Kind::string)) {
    if (a.is_markup() || b.is_markup()) return Value(escape(a).as_string() + escape(b).as_string()).as_markup();
    return Value(a.as_string() + b.as_string());
  }
  if (op == "+" && is_indexed(a) && a.kind() == b.kind()) {
    List both = a.as_list();
    both.insert(both.end(), b.as_list().begin(), b.as_list().end());
    return Value(std::move(both), a.kind());
  }
  if (op == "*" && repeats(a) && b.is_integral()) return repeat(a, b.as_integer(), budget);
  if (op == "*" && repeats(b) && a.is_integral()) return repeat(b, a.as_integer(), budget);
  if (op == "%" && a.is(Kind::string)) {
    budget.spend(a.bytes());
    return percent_format(a.as_string(), b);
  }
  if (a.is_integral() && b.is_integral() && op != "/" && (op != "**" || b.as_integer() >= 0)) {
    return integer_arithmetic(op, a.as_integer(), b.as_integer());
  }
  if (a.is_number() && b.is_number()) return real_arithmetic(op, a.as_real(), b.as_real());
  fail<InputError>("the operator ", op, " does not take ", a.description(), " and ", b.description());
}

/// Where each character of `string` starts, and then its size.
std::vector<std::size_t> character_starts(const std::string& string, Budget& budget) {
  budget.spend(string.size() / 16);
  check_size(0, count_chars(string) / 8);
  std::vector<std::size_t> starts{0};
  for (std::string_view rest = string; !rest.empty();) starts.push_back(starts.back() + take_char(rest).size());
  return starts;
}

}  // namespace

bool less(const Value& a, const Value& b) {
  if (a.is(Kind::string) && b.is(Kind::string)) return a.as_string() < b.as_string();
  if (a.is_integral() && b.is_integral()) return a.as_integer() < b.as_integer();
  if (a.is_number() && b.is_number()) {
    require<InputError>(!std::isnan(a.as_real()) && !std::isnan(b.as_real()), "nan has no order");
    return a.as_real() < b.as_real();
  }
  if (!is_indexed(a) || a.kind() != b.kind())
    fail<InputError>("cannot compare ", a.description(), " with ", b.description());
  const List &left = a.as_list(), &right = b.as_list();
  const auto [x, y] = std::mismatch(left.begin(), left.end(), right.begin(), right.end());
  return y != right.end() && (x == left.end() || less(*x, *y));
}

Value binary(std::string_view op, const Value& a, const Value& b, Budget& budget) {
  if (op == "==" || op == "!=") {
    budget.spend(std::min(a.bytes(), b.bytes()) / (a.is(Kind::string) ? 64 : 16));
    return Value::boolean((a == b) == (op == "=="));
  }
  budget.spend_bytes(a.bytes() + budget.visit(b).bytes());
  if (op.ends_with("in")) return Value::boolean(contains(b, a) == (op == "in"));
  if (op == "<" || op == ">=") return Value::boolean(less(a, b) == (op == "<"));
  if (op == ">" || op == "<=") return Value::boolean(less(b, a) == (op == ">"));
  return budget.visit(arithmetic(op, a, b, budget));
}

Value item(const Value& owner, const Value& key, Budget& budget) {
  if (owner.is(Kind::undefined)) fail<InputError>("cannot read ", excerpt(key.str()), " of ", owner.description());
  budget.spend(1);
  budget.spend_bytes(key.bytes());
  if (owner.is(Kind::object) && key.is_key()) {
    budget.spend(owner.as_object().size() / 8);
    if (Value member = owner[key.as_key()]; !member.is(Kind::undefined)) return member;
  } else if (key.is_integral() && (is_indexed(owner) || owner.is(Kind::view))) {
    const List& items = owner.as_list();
    const std::int64_t index = key.as_integer() + (key.as_integer() < 0 ? std::ssize(items) : 0);
    if (index >= 0 && index < std::ssize(items)) return items[index];
  } else if (key.is_integral() && owner.is(Kind::string) && key.as_integer() < INT64_MAX) {
    const Value stop = key.as_integer() == -1 ? Value::none() : Value::integer(key.as_integer() + 1);
    if (Value character = slice(owner, key, stop, Value::none(), budget); character.truthy()) return character;
  }
  if (!key.is(Kind::string)) return Value::undefined(key.is_integral() ? "item " + key.str() : "item");
  if (find_method(owner.kind(), key.as_string()) != nullptr) return Value::method();
  return Value::undefined(key.as_string().substr(0, 64));
}

Value attribute(const Value& owner, const Value& key, Budget& budget) {
  const bool is_method = key.is(Kind::string) && find_method(owner.kind(), key.as_string()) != nullptr;
  return is_method ? Value::method() : item(owner, key, budget);
}

Value slice(const Value& owner, const Value& start, const Value& stop, const Value& step, Budget& budget) {
  const bool is_text = owner.is(Kind::string);
  if (!is_text && !is_indexed(owner) && !owner.is(Kind::view)) fail<InputError>("cannot slice ", owner.description());
  const std::vector<std::size_t> starts =
      is_text ? character_starts(owner.as_string(), budget) : std::vector<std::size_t>();
  const std::int64_t size = is_text ? std::ssize(starts) - 1 : std::ssize(owner.as_list());
  const std::int64_t stride = step.is(Kind::none) ? 1 : std::clamp(step.as_integer(), -size - 1, size + 1);
  require<InputError>(stride != 0, "the step of a slice is zero");
  const std::int64_t low = stride > 0 ? 0 : -1, high = low + size;
  const auto bound = [&](const Value& index, std::int64_t fallback) {
    if (index.is(Kind::none)) return fallback;
    return std::clamp(index.as_integer() + (index.as_integer() < 0 ? size : 0), low, high);
  };
  const std::int64_t end = bound(stop, stride > 0 ? high : low);
  List items;
  std::string characters;
  for (std::int64_t i = bound(start, stride > 0 ? low : high); stride > 0 ? i < end : i > end; i += stride) {
    if (is_text) {
      characters.append(owner.as_string(), starts[i], starts[i + 1] - starts[i]);
    } else {
      items.push_back(owner.as_list()[i]);
    }
  }
  if (!is_text) return budget.visit(Value(std::move(items), owner.kind()));
  return owner.is_markup() ? Value(std::move(characters)).as_markup() : Value(std::move(characters));
}

}  // namespace pb::lm::jinja
