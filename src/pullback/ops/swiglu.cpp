#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/swiglu.h>
#include <pullback/ops/unary.h>

namespace pb {
namespace ops {

Tensor Swiglu::as_rows(const Tensor& input) const {
  if (gate.is_dense() && up.is_dense()) return input.reshaped({1, input.numel()});
  const Tensor matrix = input.as_matrix();
  return matrix.stride(1) == 1 ? matrix : matrix.copy();
}

void Swiglu::vjp() {
  const auto [linear, cubic, scaled] = detail::form_of(activation);
  const Tensor a = widened(gate);
  Tensor z = a, rate = a;  // the sigmoid's argument, and its slope times the sigmoid's factor
  if (cubic != 0) {
    const Tensor term = cubic * minimum(square(a), detail::GluForm::largest_square);
    z = a * (linear + term), rate = a * (linear + 3 * term);
  }
  const Tensor opened = y.grad * sigmoid(z);
  if (gate.wants_grad()) gate.grad = opened * up * (scaled ? 1 + rate * sigmoid(-z) : sigmoid(-z));
  if (up.wants_grad()) up.grad = scaled ? opened * a : opened;
}

void Swiglu::samples(Samples& s) {
  s.test("S=");
  s.test("S=0x8");
  for (const std::string kind : {"", " activation=gelu_tanh", " activation=sigmoid"}) {
    s.test("S=2x3x7" + kind);
    s.test("S=9x264" + kind);
    s.test("S=4x8" + kind, [](Draw& d) {
       d.map("gate", [](Index i, double /*gate*/) { return std::array{3e4, -3e4, 100.0, -100.0, 1.0}[i % 5]; });
     }).no_gradcheck("a step is too coarse at 3e4");
    s.large("S=515x8960" + kind);
  }
  s.test("S=4x8", [](Draw& d) { d.uniform("gate", -16, -8); });
  s.test("S=4x8 activation=sigmoid", [](Draw& d) { d.uniform("gate", -16, -8); });
  s.test("S=4x8 activation=gelu_tanh", [](Draw& d) { d.uniform("gate", -5, -3); });
  constexpr double bytes = 2.0 * 16384 * 8960;
  s.bench("swiglu", "S=16384x8960").work({.bytes = 3 * bytes}, {.bytes = 5 * bytes});
}

}  // namespace ops

Tensor swiglu(const Tensor& gate, const Tensor& up, Location where) {
  return call(ops::Swiglu{.gate = gate, .up = up}, where).y;
}

Tensor swiglu(const Tensor& gate, const Tensor& up, GluActivation activation, Location where) {
  return call(ops::Swiglu{.gate = gate, .up = up, .activation = activation}, where).y;
}

}  // namespace pb
