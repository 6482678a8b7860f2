// The CPU's direct fp32 convolution, against the fp64 reference, on more geometries than the samples have.
#include <pullback/pullback.h>

#include <random>

#include "testing.h"

using namespace pb;

namespace {

/// The output, and the gradients of x, weight and bias.
std::vector<Tensor> conv_results(const std::array<Tensor, 3>& inputs, const ConvOptions& options, DType dtype) {
  std::array<Tensor, 3> all;
  for (std::size_t k = 0; k < all.size(); ++k) all[k] = inputs[k].copy({dtype}).set_wants_grad();
  Tape tape;
  const Tensor y = conv2d(all[0], all[1], all[2], options);
  const Gradients gradients = tape.backward(sum(square(y + 1)));
  return {y, gradients[all[0]], gradients[all[1]], gradients[all[2]]};
}

void check_conv(const Shape& images, const Shape& filters, const ConvOptions& options) {
  INFO(text(images, filters, options.stride, options.padding, options.dilation, options.groups));
  const std::array inputs{normal(images), normal(filters), normal({filters[0]})};
  const auto got = conv_results(inputs, options, DType::fp32), expected = conv_results(inputs, options, DType::fp64);
  for (std::size_t k = 0; k < got.size(); ++k) CHECK(testing::relative_error(got[k], expected[k]) < 1e-5);
}

}  // namespace

TEST_CASE("conv2d in fp32 agrees with fp64 for any kernel, stride, padding, dilation and groups") {
  std::mt19937 random(7);
  const auto up_to = [&](Index most) { return 1 + static_cast<Index>(random() % most); };
  for (int trial = 0; trial < 200; ++trial) {
    const ConvOptions options{{up_to(3), up_to(3)}, {up_to(5) - 1, up_to(5) - 1}, {up_to(2), up_to(3)}, up_to(3)};
    const Shape filters{options.groups * up_to(6), up_to(5), up_to(4), up_to(4)};
    const auto size = [&](int axis) {
      return std::max<Index>((filters[2 + axis] - 1) * options.dilation[axis] - 2 * options.padding[axis], 0) +
             up_to(14);
    };
    check_conv({up_to(3), options.groups * filters[1], size(0), size(1)}, filters, options);
  }
}

TEST_CASE("conv2d in fp32 joins its tiles, and gives the same bits on any number of threads") {
  check_conv({3, 2, 70, 50}, {2, 1, 5, 5}, {.padding = 2, .groups = 2});
  check_conv({1, 50, 5, 4}, {133, 50, 3, 3}, {.padding = 1});
  check_conv({2, 3, 131, 90}, {5, 3, 3, 3}, {.stride = 2, .padding = 1});
  const std::array inputs{normal({4, 6, 64, 64}), normal({8, 6, 3, 3}), normal({8})};
  const auto on = [&](int threads) {
    set_cpu_threads(threads);
    const auto results = conv_results(inputs, {.padding = 1}, DType::fp32);
    set_cpu_threads(0);
    return results;
  };
  CHECK(std::ranges::equal(on(1), on(3), testing::identical));
}
