#include <pullback/autograd/tape.h>
#include <pullback/ops/norm.h>

#include "testing.h"

using namespace pb;
using testing::relative_error;

DEVICE_TEST_CASE("the norms give known values") {
  const Tensor x = tensor({1.0F, 7.0F}, device), weight = tensor({10.0F, 20.0F}, device);  // mean(x^2) = 25, var = 9
  CHECK(relative_error(rms_norm(x, weight, 0), tensor({2, 28})) < 1e-6);
  CHECK(relative_error(rms_norm(x, weight, 75), tensor({1, 14})) < 1e-6);
  CHECK(relative_error(layer_norm(x, {}, {}, 0), tensor({-1, 1})) < 1e-6);
  CHECK(relative_error(layer_norm(x, weight, x, 16), tensor({-5, 19})) < 1e-6);
}

DEVICE_TEST_CASE("rms_norm of a zero row is zero, with a gradient of 1 / sqrt(eps)") {
  const Tensor x = zeros({8}, {DType::bf16, device}).set_wants_grad(), one = ones({8}, x.options());
  Tape tape;
  const Tensor y = rms_norm(x, one);
  CHECK(y.to_vector() == std::vector(8, 0.0));
  CHECK(relative_error(tape.backward({{y, one}})[x], full({8}, 1000)) < 1e-6);
}
