#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/detail/pointwise_fields.h>

#include <cmath>

namespace pb {
namespace ops {
namespace {

/// Calls `make` only if `input` wants its result.
template <class Make>
void set_gradient(Field& input, const Make& make) {
  if (input.wants_grad()) pointwise::set_gradient(input, make());
}

/// Keeps a away from b and from 0, so that no finite difference crosses a kink or a pole.
void keep_apart(Draw& d, bool positive) {
  d.map("a", [=](Index /*i*/, double v) { return std::round(2 * (positive ? std::abs(v) : v)) / 2 + 0.25; });
  d.map("b", [](Index /*i*/, double v) { return std::copysign(std::round(2 * std::abs(v)) / 2 + 0.5, v); });
}

}  // namespace

Shape binary::shape_of(const Field& a, const Field& b, std::optional<double> number) {
  require(a.defined() || b.defined(), "a and b are both missing");
  const bool has_both = a.defined() && b.defined();
  require(has_both || number, a.defined() ? "b" : "a", " is missing; give it, or a number in its place");
  require(!has_both || !number, "number stands in for a or b, but both are given");
  const DType dtype = (a.defined() ? a : b).dtype();
  require(!has_both || b.dtype() == dtype, "b must be ", dtype, " (as is a), got ", b);
  if (number) pointwise::check_number(dtype, "number", *number);
  return pointwise::broadcast(std::array{&a, &b});
}

template <class F>
void Binary<F>::shapes(Dims& d) const {
  d.axes("S") = binary::shape_of(a, b, number);
  if constexpr (std::is_same_v<F, binary::Remainder>) {
    require(b.defined() || is_float(a.dtype()) || number != 0, "the divisor of an integer tensor must not be 0");
  }
}

template <class F>
void Binary<F>::vjp() {
  const Tensor& g = y.grad;
  const double given = number.value_or(0);
  const Operand left = a.defined() ? Operand(a) : Operand(given), right = b.defined() ? Operand(b) : Operand(given);
  if constexpr (std::is_base_of_v<binary::Additive, F>) {
    set_gradient(a, [&] { return g; });
    set_gradient(b, [&] { return std::is_same_v<F, binary::Add> ? g : -g; });
  } else if constexpr (std::is_same_v<F, binary::Multiply>) {
    set_gradient(a, [&] { return g * right; });
    set_gradient(b, [&] { return g * left; });
  } else if constexpr (std::is_same_v<F, binary::Divide>) {
    const Tensor share = g / right;
    set_gradient(a, [&]() -> const Tensor& { return share; });
    set_gradient(b, [&] { return share * (left / -b); });
  } else if constexpr (std::is_base_of_v<binary::Choice, F>) {
    const Tensor tied = where(left == right, g * 0.5, 0);
    constexpr bool largest = std::is_same_v<F, binary::Maximum>;
    set_gradient(a, [&] { return where(largest ? left > right : left < right, g, tied); });
    set_gradient(b, [&] { return where(largest ? left < right : left > right, g, tied); });
  } else {
    Pointwise<Binary>::vjp();
  }
}

void binary::add_samples(Samples& s, const OpDef& def) {
  const std::string_view name = def.name;
  if (name.ends_with("equal") || name == "less" || name == "greater") {
    s.fill([](Draw& d) {
      d.integers("a", -2, 3);
      d.integers("b", -2, 3);
    });
  } else if (name != "add" && name != "subtract" && name != "multiply") {
    s.fill([positive = name == "pow"](Draw& d) { keep_apart(d, positive); });
  }
  pointwise::add_samples(s, def);
  s.test("a=3x8 number=2");
  s.test("number=0.75 b=11");
  s.refuses("number=1", "both missing");
  s.refuses("a=3", "b is missing");
  s.refuses("a=3 b=3 number=0", "both are given");
}

#define PB_INSTANTIATE(Op, ...)                          \
  template void Binary<binary::Op>::shapes(Dims&) const; \
  template void Binary<binary::Op>::vjp();
PB_EACH_BINARY(PB_INSTANTIATE)

void Where::shapes(Dims& d) const {
  d.axes("S") = broadcast_shapes(condition.shape(), broadcast_shapes(a.shape(), b.shape()));
}

void Where::vjp() {
  set_gradient(a, [&] { return where(condition, y.grad, 0); });
  set_gradient(b, [&] { return where(condition, 0, y.grad); });
}

void Where::samples(Samples& s) {
  s.test("condition=3x43 a=3x43 b=3x43").exact();
  s.test("condition=2x1x16 a=5x16 b=1");
  s.refuses("condition=3 a=4 b=4", "do not broadcast");
}

}  // namespace ops

namespace {

/// At least one operand is a tensor.
DType common_dtype(const Operand& a, const Operand& b) {
  if (a.tensor != nullptr && b.tensor != nullptr) return promoted(a.tensor->dtype(), b.tensor->dtype());
  const DType dtype = (a.tensor != nullptr ? a : b).tensor->dtype();
  const Operand& number = a.tensor != nullptr ? b : a;
  if (is_float(dtype)) return dtype;
  if (!number.is_whole) return DType::fp32;
  return promoted(dtype, std::abs(number.number) <= INT32_MAX ? DType::int32 : DType::int64);
}

template <class F>
Tensor apply(const Operand& a, const Operand& b) {
  for (const Operand* operand : {&a, &b}) {
    require(operand->tensor == nullptr || operand->tensor->defined(), F::name,
            ": an operand is an undefined tensor\n  called at ", a.where);
  }
  require(a.tensor != nullptr || b.tensor != nullptr, F::name, ": one operand must be a tensor\n  called at ", a.where);
  DType dtype = promoted(common_dtype(a, b), DType::int32);
  if (!F::integers && !is_float(dtype)) dtype = DType::fp32;
  const auto converted = [&](const Operand& x) {
    return x.tensor != nullptr ? to(*x.tensor, dtype, a.where) : Tensor();
  };
  std::optional<double> number;
  if (a.tensor == nullptr || b.tensor == nullptr) number = a.tensor == nullptr ? a.number : b.number;
  ops::BinaryOp<F> op{.a = converted(a), .b = converted(b), .number = number};
  call(op_ref(op), a.where);
  return std::move(op.y);
}

}  // namespace

#define PB_DEFINE_BINARY(Op, name, function, ...) \
  Tensor function(const Operand& a, const Operand& b) { return apply<ops::binary::Op>(a, b); }
PB_EACH_BINARY(PB_DEFINE_BINARY)
PB_EACH_COMPARE(PB_DEFINE_BINARY)

Tensor operator-(const Operand& x) { return x * -1; }

Tensor where(const Tensor& condition, const Operand& a, const Operand& b) {
  const DType of_numbers = a.is_whole && b.is_whole ? DType::int64 : DType::fp32;
  const DType dtype = a.tensor != nullptr || b.tensor != nullptr ? common_dtype(a, b) : of_numbers;
  const auto converted = [&](const Operand& x) {
    return x.tensor != nullptr ? to(*x.tensor, dtype, a.where) : full({}, x.number, condition.options(dtype));
  };
  return call(ops::Where{.condition = condition, .a = converted(a), .b = converted(b)}, a.where).y;
}

}  // namespace pb
