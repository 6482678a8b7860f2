#include <pullback/check/gradcheck.h>
#include <pullback/pullback.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using testing::identical;
using testing::relative_error;

namespace {

/// Two channels, which hold 1, 3, 5, 7 and 0, 0, 0, 4.
Tensor two_channels(Device device) { return tensor(std::array<float, 8>{1, 3, 0, 0, 5, 7, 0, 4}, {2, 2, 2}, device); }

/// Its VJP runs `compose` again.
struct Tracked {
  In<"N C L"> x;
  In<"C", mutated> running_mean, running_var;
  Out<"N C L"> y{};
  PB_OP("tracked", x, running_mean, running_var, y);

  void forward() { compose(); }
  void compose() { y = batch_norm(x, running_mean, running_var, {}, {}, {.training = true, .momentum = 0.5}); }
  static void samples(Samples& /*s*/) {}
};

}  // namespace

DEVICE_TEST_CASE("batch_norm trains on the batch's statistics, and evaluates with the running ones") {
  const Tensor x = two_channels(device), mean = zeros({2}, x.options()), variance = ones({2}, x.options());
  const Tensor y = batch_norm(x, mean, variance, {}, {}, {.training = true, .momentum = 0.25, .eps = 1});
  const double unit = 1 / std::sqrt(6);
  CHECK(relative_error(y, tensor(std::array{-3 * unit, -unit, -0.5, -0.5, unit, 3 * unit, -0.5, 1.5}, x.shape())) <
        1e-6);
  CHECK(relative_error(mean, tensor({1.0, 0.25})) < 1e-6);
  CHECK(relative_error(variance, tensor({0.75 + 20.0 / 12, 1.75})) < 1e-6);

  const Tensor before = mean.copy(), weight = tensor({2.0F, 3.0F}, device), bias = tensor({-1.0F, 1.0F}, device);
  const auto column = [](const Tensor& values) { return unsqueeze(values, 1); };
  CHECK(relative_error(batch_norm(x, mean, variance, weight, bias),
                       (x - column(mean)) * column(weight * rsqrt(variance + 1e-5)) + column(bias)) < 1e-6);
  CHECK(identical(mean, before));
}

DEVICE_TEST_CASE("the running statistics move once, however often backward runs the forward pass again") {
  const Tensor x = two_channels(device).set_wants_grad();
  for (const int way : {0, 1, 2}) {
    CAPTURE(way);
    const Tensor mean = zeros({2}, x.options()), variance = ones({2}, x.options());
    const auto block = [&] { return batch_norm(x, mean, variance, {}, {}, {.training = true, .momentum = 0.5}); };
    Tape tape({.recompute_cheap = true});
    const Tensor y = way == 0 ? block() : recompute(way == 1 ? std::function(block) : [&] { return recompute(block); });
    CHECK(tape.backward(sum(square(y))).contains(x));
    CHECK(mean.to_vector() == std::vector{2.0, 0.5});
  }
  const Tensor mean = zeros({2}, x.options()), variance = ones({2}, x.options());
  Tape tape;
  const Tensor y = call(Tracked{x, mean, variance}).y;
  CHECK(tape.backward(sum(square(y))).contains(x));
  CHECK(mean.to_vector() == std::vector{2.0, 0.5});
}

TEST_CASE("batch_norm refuses running statistics that it cannot use, and leaves them as they are") {
  const Tensor x = two_channels(Device::cpu), mean = zeros({2}), variance = ones({2});
  CHECK_ERROR(batch_norm(x, {}, {}), "batch_norm", "running_mean and running_var");
  CHECK_ERROR(batch_norm(x, mean, {}, {}, {}, {.training = true}), "running_mean and running_var");
  CHECK_ERROR(batch_norm(x, mean, ones({1}), {}, {}, {.training = true}), "of shape [2]", "fp32[1]");
  CHECK_ERROR(batch_norm(x, mean, variance, {}, {}, {.training = true, .momentum = 2}), "momentum");
  CHECK_ERROR(batch_norm(x, mean, ones({2}).set_wants_grad(), {}, {}, {.training = true}), "no gradient");
  CHECK(identical(mean, zeros({2})));
}

DEVICE_TEST_CASE("the norms of channels equal their unfused forms") {
  const TensorOptions options{DType::fp32, device};
  const Tensor mean = normal({6}, options), variance = uniform({6}, options, 1, 2);
  const auto norms = [&](const Tensor& x, const Tensor& weight, const Tensor& bias) {
    return std::vector{batch_norm(x, {}, {}, weight, bias, {.training = true}),
                       batch_norm(x, mean, variance, weight, bias), group_norm(x, 3, weight, bias)};
  };
  const auto unfused = [&](const Tensor& x, const Tensor& weight, const Tensor& bias) {
    const Unfused parts;
    return norms(x, weight, bias);
  };
  CHECK(compare(norms, unfused, {normal({4, 6, 3, 5}, options), normal({6}, options), normal({6}, options)}).passed());
}

GPU_TEST_CASE("each replay of a graph updates the running statistics") {
  const Tensor x = two_channels(Device::cuda), mean = zeros({2}, x.options()), variance = ones({2}, x.options());
  const Graph graph([&] { batch_norm(x, mean, variance, {}, {}, {.training = true, .momentum = 0.5}); });
  graph.replay();
  graph.replay();
  CHECK(relative_error(mean, tensor({3.0, 0.75})) < 1e-6);
}

TEST_CASE("the norms of channels have second derivatives, in training and in evaluation") {
  const TensorOptions fp64{DType::fp64};
  const Tensor mean = normal({4}, fp64), variance = uniform({4}, fp64, 1, 2), direction = normal({3, 4, 2}, fp64);
  const auto slopes = [&](const Tensor& x, const Tensor& weight) {
    Tape tape;

    const Tensor y = batch_norm(x, {}, {}, weight, {}, {.training = true}) * batch_norm(x, mean, variance, weight) *
                     group_norm(x, 2, weight);
    return tape.gradients(sum(y * direction), {x});
  };
  CHECK(gradcheck(slopes, {normal({3, 4, 2}, fp64).set_wants_grad(), normal({4}, fp64).set_wants_grad()}).passed());
}
