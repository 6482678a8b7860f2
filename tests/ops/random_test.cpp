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

DEVICE_TEST_CASE("categorical and randint draw with the right frequencies, the same on each device") {
  const auto draws = [](Device on) {
    seed(2);
    const Tensor logits = tensor({-INFINITY, std::log(2.0F), -INFINITY, std::log(8.0F)}, on);
    return std::vector{categorical(broadcast_to(logits, {40000, 4})),
                       categorical(full({40000, 4}, -1e30, {.device = on})), randint({40000}, -1, 3, on) + 1};
  };
  const auto drawn = draws(device), on_cpu = draws(Device::cpu);
  for (std::size_t i = 0; i < drawn.size(); ++i) {
    const Tensor expected = i == 0 ? tensor({0.0, 0.2, 0.0, 0.8}) : full({4}, 0.25);
    CHECK(testing::relative_error(mean(one_hot(drawn[i], 4), 0), expected) < 0.03);
    CHECK(testing::identical(drawn[i], on_cpu[i]));
  }
  CHECK(sum(drawn[0] == 0).item() + sum(drawn[0] == 2).item() == 0);
  CHECK(min(randint({99}, INT64_MIN, INT64_MAX, device)).item() < -1e18);
}

DEVICE_TEST_CASE("gradients reach the parameters of a reparameterised draw") {
  seed(3);
  const Tensor centre = tensor({1.5F}, device).set_wants_grad(), spread = tensor({0.5F}, device).set_wants_grad();
  Tape tape;
  // The mean of the squares tends to centre^2 + spread^2.
  const Gradients gradients = tape.backward(mean(square(centre + spread * normal({100000}, centre.options()))));
  CHECK(std::abs(gradients[centre].item() - 3) < 0.05);
  CHECK(std::abs(gradients[spread].item() - 1) < 0.05);
}
