#include <pullback/autograd/tape.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/random.h>
#include <pullback/ops/swiglu.h>
#include <pullback/ops/unary.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using testing::relative_error;

DEVICE_TEST_CASE("swiglu gives known values") {
  const float log3 = std::log(3.0F);  // its sigmoid is 3/4
  const Tensor y = swiglu(tensor({0.0F, log3, -log3}, device), tensor({5.0F, 4.0F, 8.0F}, device));
  CHECK(relative_error(y, tensor({0.0F, 3 * log3, -2 * log3})) < 1e-6);
}

DEVICE_TEST_CASE("each activation of swiglu is the op of that name") {
  const Tensor gate = normal({5, 67}, {DType::fp32, device}, 0, 3), up = normal(gate.shape(), gate.options());
  CHECK(relative_error(swiglu(gate, up, GluActivation::silu), silu(gate) * up) < 1e-6);
  CHECK(relative_error(swiglu(gate, up, GluActivation::gelu_tanh), gelu_tanh(gate) * up) < 1e-6);
  CHECK(relative_error(swiglu(gate, up, GluActivation::sigmoid), sigmoid(gate) * up) < 1e-6);
}

DEVICE_TEST_CASE("swiglu reads the halves of one matrix without copying them") {
  for (const Index half : {1024, 1027}) {
    const Tensor both = normal({2, 3, 2 * half}).copy({DType::fp32, device});
    const Tensor gate = both.narrowed(-1, 0, half), up = both.narrowed(-1, half, half);
    const auto run = [](const Tensor& a, const Tensor& b) {
      Tape tape;
      const Tensor y = swiglu(a.set_wants_grad(), b.set_wants_grad());
      const Gradients gradients = tape.backward({{y, y.detached().copy()}});
      return std::array{y, gradients[a], gradients[b]};
    };
    const auto got = run(gate, up), expected = run(gate.copy(), up.copy());
    for (std::size_t i = 0; i < got.size(); ++i) CHECK(relative_error(got[i], expected[i]) < 1e-6);

    reset_peak_memory(device);
    const Index before = memory_stats(device).live, bytes = swiglu(gate, up).bytes();
    CHECK(memory_stats(device).peak - before < 2 * bytes);
  }
}
