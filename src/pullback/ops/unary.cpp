#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/unary.h>

#include <cmath>

namespace pb {
namespace {

bool holds_integers(const Tensor& x) { return x.defined() && !is_float(x.dtype()); }

}  // namespace

void ops::unary::add_samples(Samples& s, std::string_view name) {
  const bool positive = name == "log" || name == "log1p" || name == "sqrt" || name == "rsqrt";
  s.fill([positive](Draw& d) {
    d.map("x", [positive](Index /*i*/, double x) { return x < 0 && !positive ? x - 0.1 : std::abs(x) + 0.1; });
  });
  s.test("S=");
  s.test("S=3x7");
  s.test("S=2x1029");
  if (positive || name.starts_with("exp")) return;
  s.test("S=8", [](Draw& d) {
     d.values("x", {-3e4, -200, -90, -1, 2, 90, 200, 3e4});
   }).no_gradcheck("the values differ too much in size for one step");
}

Tensor exp(const Tensor& x, Location where) { return call(ops::Exp{.x = x}, where).y; }
Tensor expm1(const Tensor& x, Location where) { return call(ops::Expm1{.x = x}, where).y; }
Tensor log(const Tensor& x, Location where) { return call(ops::Log{.x = x}, where).y; }
Tensor log1p(const Tensor& x, Location where) { return call(ops::Log1p{.x = x}, where).y; }
Tensor sqrt(const Tensor& x, Location where) { return call(ops::Sqrt{.x = x}, where).y; }
Tensor rsqrt(const Tensor& x, Location where) { return call(ops::Rsqrt{.x = x}, where).y; }
Tensor square(const Tensor& x, Location where) { return call(ops::Square{.x = x}, where).y; }
Tensor abs(const Tensor& x, Location where) { return call(ops::Abs{.x = x}, where).y; }
Tensor sin(const Tensor& x, Location where) { return call(ops::Sin{.x = x}, where).y; }
Tensor cos(const Tensor& x, Location where) { return call(ops::Cos{.x = x}, where).y; }
Tensor erf(const Tensor& x, Location where) { return call(ops::Erf{.x = x}, where).y; }
Tensor relu(const Tensor& x, Location where) { return call(ops::Relu{.x = x}, where).y; }
Tensor tanh(const Tensor& x, Location where) { return call(ops::Tanh{.x = x}, where).y; }
Tensor sigmoid(const Tensor& x, Location where) { return call(ops::Sigmoid{.x = x}, where).y; }
Tensor softplus(const Tensor& x, Location where) { return call(ops::Softplus{.x = x}, where).y; }
Tensor silu(const Tensor& x, Location where) { return call(ops::Silu{.x = x}, where).y; }
Tensor gelu(const Tensor& x, Location where) { return call(ops::Gelu{.x = x}, where).y; }
Tensor gelu_tanh(const Tensor& x, Location where) { return call(ops::GeluTanh{.x = x}, where).y; }

Tensor floor(const Tensor& x, Location where) {
  return holds_integers(x) ? clone(x, where) : call(ops::Floor{.x = x}, where).y;
}

Tensor ceil(const Tensor& x, Location where) {
  return holds_integers(x) ? clone(x, where) : -floor(-Operand(x, where), where);
}

Tensor round(const Tensor& x, Location where) {
  return holds_integers(x) ? clone(x, where) : call(ops::Round{.x = x}, where).y;
}

Tensor sign(const Tensor& x, Location where) {
  if (holds_integers(x)) return to(sign(to(x, DType::fp32, where), where), x.dtype(), where);
  return call(ops::Sign{.x = x}, where).y;
}

}  // namespace pb
