// Convolution and pooling.
#include <pullback/pullback.h>

#include <numeric>

#include "testing.h"

using namespace pb;
using Values = std::vector<double>;

namespace {

/// 1, 2, 3, ...
Tensor counting(const Shape& shape, Device device) {
  std::vector<float> values(static_cast<std::size_t>(shape.numel()));
  std::iota(values.begin(), values.end(), 1.0F);
  return tensor(values, shape, device);
}

}  // namespace

DEVICE_TEST_CASE("conv2d slides an unflipped kernel") {
  const Tensor x = counting({1, 1, 3, 3}, device), weight = counting({1, 1, 2, 2}, device);
  CHECK(conv2d(x, weight, tensor({0.5F}, device)).to_vector() == Values{37.5, 47.5, 67.5, 77.5});
  CHECK(conv2d(x, weight, {}, {.stride = 2, .padding = 1}).to_vector() == Values{4, 18, 36, 77});
  CHECK(conv2d(x, weight, {}, {.dilation = {2, 1}}).to_vector() == Values{58, 68});
  CHECK_ERROR(conv2d(squeeze(x, 0), weight), "conv2d", "x must have shape [N, C, H, W]");
}

DEVICE_TEST_CASE("conv2d equals its definition with every setting at once") {
  const Tensor x = counting({2, 4, 7, 6}, device), weight = counting({6, 2, 3, 2}, device);
  const Tensor y = conv2d(x, weight, {}, {.stride = {2, 1}, .padding = {1, 2}, .dilation = {1, 3}, .groups = 2});
  REQUIRE(y.shape() == Shape{2, 6, 4, 7});
  const Values pixels = x.to_vector(), taps = weight.to_vector();
  Values expected;
  for (Index at = 0; at < y.numel(); ++at) {
    const Index n = at / 168, o = at / 28 % 6;
    double total = 0;
    for (Index tap = 0; tap < 12; ++tap) {
      const Index c = o / 3 * 2 + tap / 6, row = at / 7 % 4 * 2 - 1 + tap / 2 % 3, column = at % 7 - 2 + tap % 2 * 3;
      if (row < 0 || row >= 7 || column < 0 || column >= 6) continue;
      total += pixels[((n * 4 + c) * 7 + row) * 6 + column] * taps[o * 12 + tap];
    }
    expected.push_back(total);
  }
  CHECK(y.to_vector() == expected);
}

DEVICE_TEST_CASE("conv2d sums the gradients of bf16 parameters in fp32") {
  const TensorOptions bf16{DType::bf16, device};
  const Tensor weight = ones({1, 1, 1, 1}, bf16).set_wants_grad(), bias = ones({1}, bf16).set_wants_grad();
  Tape tape;
  const Gradients gradients = tape.backward(sum(conv2d(ones({7, 1, 11, 13}, bf16), weight, bias)));
  CHECK(gradients[weight].item() == 1001);
  CHECK(gradients[bias].item() == 1001);
}

DEVICE_TEST_CASE("pools treat padding as absent for the maximum, and as zeros for the mean") {
  const Tensor x = counting({1, 1, 3, 3}, device);
  CHECK(max_pool2d(x, 2).to_vector() == Values{5});
  CHECK(max_pool2d(x, {1, 3}).to_vector() == Values{3, 6, 9});
  CHECK(max_pool2d(-x, 2, {.padding = 1}).to_vector() == Values{-1, -2, -4, -5});
  CHECK(avg_pool2d(x, 2, {.stride = 1}).to_vector() == Values{3, 4, 6, 7});
  CHECK(avg_pool2d(x, 2, {.padding = 1}).to_vector() == Values{0.25, 1.25, 2.75, 7});
}

DEVICE_TEST_CASE("max_pool2d gives each window's gradient to its first maximum or NaN") {
  const auto gradient = [&](const std::vector<float>& row) {
    const Tensor x = tensor(row, {1, 1, 1, 4}, device).set_wants_grad();
    Tape tape;
    return tape.backward(sum(max_pool2d(x, {1, 3}, {.stride = 1, .padding = {0, 1}})))[x].to_vector();
  };
  CHECK(gradient({1, 5, 2, 0}) == Values{0, 3, 1, 0});
  CHECK(gradient({-INFINITY, -INFINITY, -INFINITY, -INFINITY}) == Values{2, 1, 1, 0});
  CHECK(gradient({9, NAN, NAN, 9}) == Values{0, 3, 1, 0});
  CHECK(std::isnan(max_pool2d(tensor(std::vector{1.0F, NAN, 3.0F, 2.0F}, {1, 1, 2, 2}, device), 2).item()));

  const auto choosing = [&](double tap) {
    const Tensor index = full({1, 1, 1, 1}, tap, {DType::int64, device});
    return call(ops::MaxPool2d{.x = counting({1, 1, 2, 2}, device), .kernel = {2}, .index = index}).y.item();
  };
  CHECK(choosing(1) == 2);
  CHECK_ERROR(choosing(4), "max_pool2d", "index holds 4");
}

DEVICE_TEST_CASE("conv1d slides along a sequence") {
  const Tensor x = tensor(std::array<float, 5>{1, 2, 3, 4, 5}, {1, 1, 5}, device);
  const Tensor weight = tensor(std::array<float, 2>{1, 10}, {1, 1, 2}, device);
  const Tensor y = conv1d(x, weight, tensor({100.0F}, device), {.stride = 2, .padding = 1, .dilation = 2});
  CHECK(testing::identical(y, tensor(std::array<float, 3>{120, 142, 104}, {1, 1, 3})));
  CHECK_ERROR(conv1d(ones({1, 5}), weight), "conv1d", "[N, C, L]");
  CHECK_ERROR(conv1d(ones({1, 2, 5}, x.options()), weight), "conv1d", "one row", "C = 2");
}

DEVICE_TEST_CASE("conv_transpose2d is the VJP of conv2d") {
  const TensorOptions options{DType::fp32, device};
  const Tensor x = zeros({2, 4, 8, 9}, options).set_wants_grad(), weight = normal({6, 2, 3, 2}, options);
  Tape tape;
  const Tensor y = conv2d(x, weight, {}, {.stride = {2, 3}, .padding = 1, .dilation = {1, 2}, .groups = 2});
  const Tensor g = normal(y.shape(), options);
  const Tensor spread = conv_transpose2d(
      g, weight, {}, {.stride = {2, 3}, .padding = 1, .output_padding = {1, 2}, .dilation = {1, 2}, .groups = 2});
  CHECK(testing::relative_error(spread, tape.backward({{y, g}})[x]) < 1e-6);
}

DEVICE_TEST_CASE("interpolate gives known values") {
  const Tensor x = tensor(std::array<float, 2>{0, 12}, {1, 1, 1, 2}, device);
  const auto row = [&](const InterpolateOptions& options, Index width) {
    return interpolate(x, {1, width}, options).to_vector();
  };
  CHECK(row({}, 5) == std::vector<double>{0, 0, 0, 12, 12});
  CHECK(row({Interpolation::bilinear}, 4) == std::vector<double>{0, 3, 9, 12});
  CHECK(row({Interpolation::bilinear, true}, 5) == std::vector<double>{0, 3, 6, 9, 12});
}

// The GPU's VJP finds the readers of an input by this count.
TEST_CASE("a resampling knows how many outputs lie below each input") {
  for (const InterpolateOptions how :
       {InterpolateOptions{}, {Interpolation::bilinear}, {Interpolation::bilinear, true}}) {
    for (Index sizes = 0; sizes < 144; ++sizes) {
      const ops::Resampling axis(1 + sizes / 12, 1 + sizes % 12, how.mode, how.align_corners);
      for (Index input = -1; input <= axis.inputs; ++input) {
        Index below = 0;
        for (Index output = 0; output < axis.outputs; ++output)
          below += axis.blend<float>(output).first < input ? 1 : 0;
        REQUIRE(axis.outputs_below(input) == below);
      }
    }
  }
}
