// Elementwise functions of one tensor, activations included.
#pragma once

#include <pullback/autograd/call.h>

#include <cmath>

namespace pb {
namespace ops {

/// Each function states its value, and its slope in terms of x, or of y where that is as accurate. The tape then keeps
/// only that tensor. T is float or double, on either device.
namespace unary {

template <class T>
PB_HOST_DEVICE T logistic(T x) {
  return 1 / (1 + std::exp(-x));
}

// clang-format off
#define PB_UNARY(Name, NAME, ARGUMENT, VALUE, SLOPE)                                             \
  struct Name {                                                                                  \
    static constexpr const char* name = NAME;                                                    \
    static constexpr bool slope_from_y = #ARGUMENT[0] == 'y';                                    \
    template <class T> PB_HOST_DEVICE static T value(T x) { return VALUE; }                      \
    template <class T> PB_HOST_DEVICE static T slope([[maybe_unused]] T ARGUMENT) { return SLOPE; } \
  }
PB_UNARY(Exp,      "exp",      y, std::exp(x),      y);
PB_UNARY(Expm1,    "expm1",    x, std::expm1(x),    std::exp(x));
PB_UNARY(Log,      "log",      x, std::log(x),      1 / x);
PB_UNARY(Log1p,    "log1p",    x, std::log1p(x),    1 / (1 + x));
PB_UNARY(Sqrt,     "sqrt",     y, std::sqrt(x),     1 / (2 * y));
PB_UNARY(Rsqrt,    "rsqrt",    x, 1 / std::sqrt(x), -1 / (2 * x * std::sqrt(x)));
PB_UNARY(Square,   "square",   x, x * x,            2 * x);
PB_UNARY(Abs,      "abs",      x, std::fabs(x),     T(x > 0) - T(x < 0));
PB_UNARY(Sin,      "sin",      x, std::sin(x),      std::cos(x));
PB_UNARY(Cos,      "cos",      x, std::cos(x),      -std::sin(x));
PB_UNARY(Erf,      "erf",      x, std::erf(x),      T(1.1283791670955126) * std::exp(-x * x));
PB_UNARY(Relu,     "relu",     y, x < 0 ? 0 : x,    T(y > 0));
// Near saturation, a bf16 y has no digits left of 1 - y, so these two go back to x.
PB_UNARY(Tanh,     "tanh",     x, std::tanh(x),     4 * logistic(2 * x) * logistic(-2 * x));
PB_UNARY(Sigmoid,  "sigmoid",  x, logistic(x),      logistic(x) * logistic(-x));
PB_UNARY(Softplus, "softplus", x, (x < 0 ? 0 : x) + std::log1p(std::exp(-std::fabs(x))), logistic(x));
PB_UNARY(Silu,     "silu",     x, x * logistic(x),  logistic(x) * (1 + x * logistic(-x)));
PB_UNARY(Gelu,     "gelu",     x, x / 2 * std::erfc(x * T(-0.7071067811865476)),
         std::erfc(x * T(-0.7071067811865476)) / 2 + x * T(0.3989422804014327) * std::exp(-x * x / 2));
#undef PB_UNARY
// clang-format on

/// x/2 (1 + tanh(u)) = x logistic(2u), with u = sqrt(2/pi) (x + 0.044715 x^3) (Hendrycks and Gimpel, 2016).
struct GeluTanh {
  static constexpr const char* name = "gelu_tanh";
  static constexpr bool slope_from_y = false;
  static constexpr double linear = 1.5957691216057308, cubic = linear * 0.044715;

  template <class T>
  PB_HOST_DEVICE static T value(T x) {
    return x * logistic(x * (T(linear) + T(cubic) * x * x));
  }
  template <class T>
  PB_HOST_DEVICE static T slope(T x) {
    const T z = x * (T(linear) + T(cubic) * x * x), bell = logistic(z) * logistic(-z);
    return logistic(z) + (bell > 0 ? bell * x * (T(linear) + T(3 * cubic) * x * x) : 0);
  }
};

/// Draws x from the function's domain, away from any kink.
void add_samples(Samples& s, std::string_view name);

}  // namespace unary

template <class F>
struct Unary {
  In<"*S", F::slope_from_y ? Flag::none : saved> x;
  Out<"*S", F::slope_from_y ? saved : Flag::none> y{};
  PB_OP(F::name, x, y);
  static constexpr bool native_fp32 = true;

  const Tensor& slope_argument() const { return F::slope_from_y ? static_cast<const Tensor&>(y) : x; }
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s) { unary::add_samples(s, F::name); }
};

using Exp = Unary<unary::Exp>;
using Expm1 = Unary<unary::Expm1>;
using Log = Unary<unary::Log>;
using Log1p = Unary<unary::Log1p>;
using Sqrt = Unary<unary::Sqrt>;
using Rsqrt = Unary<unary::Rsqrt>;
using Square = Unary<unary::Square>;
using Abs = Unary<unary::Abs>;
using Sin = Unary<unary::Sin>;
using Cos = Unary<unary::Cos>;
using Erf = Unary<unary::Erf>;
using Relu = Unary<unary::Relu>;
using Tanh = Unary<unary::Tanh>;
using Sigmoid = Unary<unary::Sigmoid>;
using Softplus = Unary<unary::Softplus>;
using Silu = Unary<unary::Silu>;
using Gelu = Unary<unary::Gelu>;
using GeluTanh = Unary<unary::GeluTanh>;

/// For the backends, which instantiate their kernels for each function.
// clang-format off
#define PB_EACH_UNARY(X) X(Exp) X(Expm1) X(Log) X(Log1p) X(Sqrt) X(Rsqrt) X(Square) X(Abs) X(Sin) X(Cos) X(Erf) \
  X(Relu) X(Tanh) X(Sigmoid) X(Softplus) X(Silu) X(Gelu) X(GeluTanh)
// clang-format on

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

}  // namespace pb
