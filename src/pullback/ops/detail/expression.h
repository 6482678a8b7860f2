// A pointwise op's formulas on whole tensors. Each step is then an op, which a tape can differentiate again.
#pragma once

#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/logical.h>
#include <pullback/ops/unary.h>

namespace pb::formula {

/// A tensor or a number, with the operators and functions of `Values`.
class Expression {
 public:
  struct Condition {
    Tensor holds;
    DType dtype;  ///< Of the values that were compared.

    friend Condition operator!(const Condition& a) { return {logical_not(a.holds), a.dtype}; }
    friend Condition operator&&(const Condition& a, const Condition& b) {
      return {logical_and(a.holds, b.holds), a.dtype};
    }
    friend Condition operator||(const Condition& a, const Condition& b) {
      return {logical_or(a.holds, b.holds), a.dtype};
    }
  };

  // NOLINTBEGIN(google-explicit-constructor)
  template <std::same_as<Tensor> T>
  Expression(T tensor) : tensor_(std::move(tensor)) {}
  template <class Number>
    requires std::is_arithmetic_v<Number>
  Expression(Number number) : number_(static_cast<double>(number)) {}
  // NOLINTEND(google-explicit-constructor)

  /// A field of an op of these options, as its kernels would see it: bf16 in fp32, and `absent` if it is undefined.
  static Expression of(const Tensor& field, double absent, TensorOptions options) {
    if (is_float(options.dtype)) options.dtype = widened(options.dtype);
    return field.defined() ? to(field, options.dtype) : full({}, absent, options);
  }
  Tensor tensor(TensorOptions options) const { return tensor_.defined() ? tensor_ : full({}, number_, options); }

#define PB_OF_ONE(name) \
  friend Expression name(const Expression& x) { return pb::name(x.tensor_); }
#define PB_OF_TWO(name) \
  friend Expression name(const Expression& a, const Expression& b) { return pb::name(a.beside(b), b.beside(a)); }
#define PB_COMPARISON(name)                                                                     \
  friend Condition name(const Expression& a, const Expression& b) {                             \
    return {pb::name(a.beside(b), b.beside(a)), (a.tensor_.defined() ? a : b).tensor_.dtype()}; \
  }
  // clang-format off
  PB_OF_ONE(exp) PB_OF_ONE(expm1) PB_OF_ONE(log) PB_OF_ONE(log1p) PB_OF_ONE(sqrt) PB_OF_ONE(sin) PB_OF_ONE(cos)
  PB_OF_ONE(erf) PB_OF_ONE(tanh) PB_OF_ONE(sigmoid) PB_OF_ONE(floor) PB_OF_ONE(round) PB_OF_ONE(sign)
  PB_OF_ONE(operator-)
  PB_OF_TWO(operator+) PB_OF_TWO(operator-) PB_OF_TWO(operator*) PB_OF_TWO(operator/)
  PB_OF_TWO(pow) PB_OF_TWO(remainder) PB_OF_TWO(maximum) PB_OF_TWO(minimum)
  PB_COMPARISON(operator<) PB_COMPARISON(operator<=) PB_COMPARISON(operator>) PB_COMPARISON(operator>=)
  PB_COMPARISON(operator==) PB_COMPARISON(operator!=)
  // clang-format on
#undef PB_OF_ONE
#undef PB_OF_TWO
#undef PB_COMPARISON

                      friend Expression where(const Condition& condition, const Expression& a, const Expression& b) {
    const Expression first = a.tensor(condition.holds.options(condition.dtype));
    return pb::where(condition.holds, first.tensor_, b.beside(first));
  }
  friend Expression clamp(const Expression& x, const Expression& low, const Expression& high) {
    return where(x < low, low, where(x > high, high, x));
  }
  friend Expression abs(const Expression& x) { return is_float(x.tensor_.dtype()) ? pb::abs(x.tensor_) : x * sign(x); }
  friend Expression square(const Expression& x) { return x * x; }
  friend Expression erfc(const Expression& x) { return 1 - erf(x); }
  friend Expression sigmoid_slope(const Expression& x) { return sigmoid(x) * sigmoid(-x); }

 private:
  /// A number takes the dtype of the tensor beside it, even that of an integer one.
  Operand beside(const Expression& other) const {
    if (tensor_.defined()) return tensor_;
    return is_float(other.tensor_.dtype()) ? Operand(number_) : Operand(convert<Index>(number_));
  }

  Tensor tensor_;
  double number_ = 0;
};

}  // namespace pb::formula
