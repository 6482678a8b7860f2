#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;

DEVICE_TEST_CASE("random tensors have the moments of their distributions") {
  seed(1);
  const TensorOptions options{.device = device};
  const Tensor z = (normal({400000}, options, 3, 2) - 3) / 2, u = uniform({400000}, options, 2, 4);
  CHECK(std::abs(mean(z).item()) < 0.01);
  CHECK(std::abs(mean(square(z)).item() - 1) < 0.01);
  CHECK(std::abs(mean(square(square(z))).item() - 3) < 0.1);
  CHECK(std::abs(mean(slice(z, 0, 1, 400000) * slice(z, 0, 0, -1)).item()) < 0.01);
  CHECK(std::abs(mean(u).item() - 3) < 0.005);
  CHECK(std::abs(mean(square(u - 3)).item() - 1.0 / 3) < 0.005);

  const Tensor dropped = dropout(ones({400000}, options), 0.2);
  CHECK(max(dropped).item() == 1.25);
  CHECK(std::abs(sum(dropped == 0).item() / 400000 - 0.2) < 0.005);
}

DEVICE_TEST_CASE("a seed gives the same numbers on each device and in each dtype, and each draw new ones") {
  const auto draws = [](std::uint64_t value, TensorOptions options) {
    seed(value);
    const Tensor first = normal({1001}, options), second = normal({1001}, options), third = uniform({1001}, options);
    return std::vector{first.to_vector(), second.to_vector(), dropout(third, 0.5).to_vector()};
  };
  const auto expected = draws(7, {DType::fp64});
  CHECK(draws(7, {DType::fp32, device}) == expected);
  CHECK(expected[0] != expected[1]);
  CHECK(draws(8, {DType::fp32, device})[0] != expected[0]);
}
