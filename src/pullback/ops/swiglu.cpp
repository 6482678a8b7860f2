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
  const Tensor z = widened(gate), opened = y.grad * sigmoid(z);
  if (gate.wants_grad()) gate.grad = opened * up * (1 + z * sigmoid(-z));
  if (up.wants_grad()) up.grad = opened * z;
}

void Swiglu::samples(Samples& s) {
  s.test("S=");
  s.test("S=2x3x7");
  s.test("S=9x264");
  s.test("S=0x8");
  s.test("S=4x8", [](Draw& d) {
     d.map("gate", [](Index i, double /*gate*/) { return std::array{3e4, -3e4, 100.0, -100.0}[i % 4]; });
   }).no_gradcheck("a step is too coarse at 3e4");
  s.test("S=4x8", [](Draw& d) { d.uniform("gate", -16, -8); });
  s.large("S=515x8960");
  constexpr double bytes = 2.0 * 16384 * 8960;
  s.bench("swiglu", "S=16384x8960").work({.bytes = 3 * bytes}, {.bytes = 5 * bytes});
}

}  // namespace ops

Tensor swiglu(const Tensor& gate, const Tensor& up, Location where) {
  return call(ops::Swiglu{.gate = gate, .up = up}, where).y;
}

}  // namespace pb
