// Elementwise functions of one tensor, activations included.
#pragma once

#include <pullback/ops/pointwise.h>

namespace pb {
namespace ops {

/// Each function states its value, and its slope in terms of x, or of y where that is as accurate. The tape then keeps
/// only that tensor.
namespace unary {

/// x/2 (1 + tanh(u)) = x sigmoid(2u), with u = sqrt(2/pi) (x + 0.044715 x^3) (Hendrycks and Gimpel, 2016).
struct TanhForm {
  static constexpr double linear = 1.5957691216057308, cubic = linear * 0.044715;

  static PB_FORMULA logit(auto x) { return x * (linear + cubic * x * x); }
  static PB_FORMULA slope(auto any) {
    // Beyond 30 the slope is 0 or 1 to the last bit, and the cube could overflow.
    const auto x = where(abs(any) > 30, 30 * sign(any), any), z = logit(x);
    return sigmoid(z) + sigmoid_slope(z) * x * (linear + 3 * cubic * x * x);
  }
};

// A row is an op: its type, its name, what its slope reads, its value and its slope.
// Near saturation, a bf16 y has no digits left of 1 - y, so tanh and sigmoid go back to x. Steps have no gradient.
// clang-format off
#define PB_EACH_UNARY(X)                                                                                          \
  X(Exp,      exp,       y,    exp(x),                                   y)                                       \
  X(Expm1,    expm1,     x,    expm1(x),                                 exp(x))                                  \
  X(Log,      log,       x,    log(x),                                   1 / x)                                   \
  X(Log1p,    log1p,     x,    log1p(x),                                 1 / (1 + x))                             \
  X(Sqrt,     sqrt,      y,    sqrt(x),                                  1 / (2 * y))                             \
  X(Rsqrt,    rsqrt,     x,    1 / sqrt(x),                              -1 / (2 * x * sqrt(x)))                  \
  X(Square,   square,    x,    x * x,                                    2 * x)                                   \
  X(Abs,      abs,       x,    abs(x),                                   sign(x))                                 \
  X(Sin,      sin,       x,    sin(x),                                   cos(x))                                  \
  X(Cos,      cos,       x,    cos(x),                                   -sin(x))                                 \
  X(Erf,      erf,       x,    erf(x),                                   1.1283791670955126 * exp(-x * x))        \
  X(Relu,     relu,      y,    where(x < 0, 0, x),                       y > 0)                                   \
  X(Tanh,     tanh,      x,    tanh(x),                                  4 * sigmoid_slope(2 * x))                \
  X(Sigmoid,  sigmoid,   x,    sigmoid(x),                               sigmoid_slope(x))                        \
  X(Softplus, softplus,  x,    where(x < 0, 0, x) + log1p(exp(-abs(x))), sigmoid(x))                              \
  X(Silu,     silu,      x,    x * sigmoid(x),                           sigmoid(x) * (1 + x * sigmoid(-x)))      \
  X(Gelu,     gelu,      x,    x * 0.5 * erfc(x * -0.7071067811865476),                                           \
                               0.5 * erfc(x * -0.7071067811865476) + x * 0.3989422804014327 * exp(x * x * -0.5))  \
  X(GeluTanh, gelu_tanh, x,    x * sigmoid(TanhForm::logit(x)),          TanhForm::slope(x))                      \
  X(Floor,    floor,     none, floor(x),                                 0)                                       \
  X(Round,    round,     none, round(x),                                 0)                                       \
  X(Sign,     sign,      none, sign(x),                                  0)

#define PB_UNARY(Name, NAME, ARGUMENT, VALUE, SLOPE)                                                \
  struct Name {                                                                                     \
    static constexpr const char* name = #NAME;                                                      \
    static constexpr char slope_from = #ARGUMENT[0];                                                \
    static PB_FORMULA value(auto x) { return VALUE; }                                               \
    static PB_FORMULA slopes([[maybe_unused]] auto ARGUMENT) { return SLOPE; } /* NOLINT(bugprone-macro-parentheses) */ \
  };
// clang-format on
PB_EACH_UNARY(PB_UNARY)
#undef PB_UNARY

/// Draws x from the function's domain, away from any kink.
void add_samples(Samples& s, const OpDef& def);

}  // namespace unary

template <class F>
struct Unary : Pointwise<Unary<F>, F::slope_from != 'n'>, F {
  In<"*S", strided, own_grad, F::slope_from == 'x' ? saved : F::slope_from == 'y' ? Flag::none : constant> x;
  Out<"*S", strided, F::slope_from == 'y' ? saved : Flag::none> y{};
  PB_OP(F::name, x, y);

  static void samples(Samples& s) { unary::add_samples(s, op_def<Unary>()); }
};

#define PB_UNARY(Name, ...) using Name = Unary<unary::Name>;  // NOLINT(bugprone-macro-parentheses)
PB_EACH_UNARY(PB_UNARY)
#undef PB_UNARY

}  // namespace ops

Tensor exp(const Tensor& x, Location where = {});
Tensor expm1(const Tensor& x, Location where = {});
Tensor log(const Tensor& x, Location where = {});
Tensor log1p(const Tensor& x, Location where = {});
Tensor sqrt(const Tensor& x, Location where = {});
Tensor rsqrt(const Tensor& x, Location where = {});
Tensor square(const Tensor& x, Location where = {});
Tensor abs(const Tensor& x, Location where = {});
Tensor sin(const Tensor& x, Location where = {});
Tensor cos(const Tensor& x, Location where = {});
Tensor erf(const Tensor& x, Location where = {});
Tensor relu(const Tensor& x, Location where = {});
Tensor tanh(const Tensor& x, Location where = {});
Tensor sigmoid(const Tensor& x, Location where = {});
Tensor softplus(const Tensor& x, Location where = {});
Tensor silu(const Tensor& x, Location where = {});
Tensor gelu(const Tensor& x, Location where = {});
Tensor gelu_tanh(const Tensor& x, Location where = {});

/// These four take integers too, and their results are constants. `round` takes a half to the even neighbour, and the
/// `sign` of NaN is 0.
Tensor floor(const Tensor& x, Location where = {});
Tensor ceil(const Tensor& x, Location where = {});
Tensor round(const Tensor& x, Location where = {});
Tensor sign(const Tensor& x, Location where = {});

}  // namespace pb
