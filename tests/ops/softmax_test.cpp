#include <pullback/autograd/tape.h>
#include <pullback/ops/softmax.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using testing::relative_error;

DEVICE_TEST_CASE("softmax gives known values along either axis") {
  const Tensor x = tensor(std::array{0.0F, std::log(3.0F), std::log(4.0F), std::log(12.0F)}, {2, 2}, device);
  CHECK(relative_error(softmax(x), tensor(std::array{0.25, 0.75, 0.25, 0.75}, {2, 2})) < 1e-6);
  CHECK(relative_error(softmax(x, 0), tensor(std::array{0.2, 0.2, 0.8, 0.8}, {2, 2})) < 1e-6);
  const double low = std::log(0.2), high = std::log(0.8);
  CHECK(relative_error(log_softmax(x, -2), tensor(std::array{low, low, high, high}, {2, 2})) < 1e-6);
  CHECK_ERROR(softmax(x, 2), "softmax", "axis 2");
}

DEVICE_TEST_CASE("softmax and its logarithm are finite at logits of 1e4 and -inf") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Tensor x = tensor({-HUGE_VAL, 1e4, -1e4, 1e4}).copy({dtype, device}).set_wants_grad();
    const Tensor g = tensor({1, 2, 3, 6}).copy(x.options());
    const auto run = [&](auto* function) {
      Tape tape;
      const Tensor y = function(x, -1, {});
      return std::pair(y.to_vector(), tape.backward({{y, g}})[x]);
    };
    const auto [p, dx] = run(softmax);
    CHECK(p == std::vector{0.0, 0.5, 0.0, 0.5});
    CHECK(relative_error(dx, tensor({0, -1, 0, 1})) < 1e-6);
    const auto [log_p, dx_of_log] = run(log_softmax);
    CHECK(log_p[0] == -HUGE_VAL);
    CHECK(log_p[1] == doctest::Approx(-std::log(2)).epsilon(4e-3));
    CHECK(log_p[2] == doctest::Approx(-2e4).epsilon(4e-3));
    CHECK(relative_error(dx_of_log, tensor({1, -4, 3, 0})) < 1e-6);
  }
}

DEVICE_TEST_CASE("softmax hides no NaN") {
  const Tensor x = tensor(std::array{1.0F, NAN, -INFINITY, -INFINITY}, {2, 2}, device);
  for (const double p : softmax(x).to_vector()) CHECK(std::isnan(p));
}
