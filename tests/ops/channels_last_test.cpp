// The image ops on channels-last tensors, which no sample has, against the same calls on dense ones in fp64.
#include <pullback/backends/channels_last.h>
#include <pullback/core/settings.h>
#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;

namespace {

using ImageFunction = std::function<Tensor(std::span<const Tensor>)>;

/// The output, and each input's gradient. The first input is the images.
std::vector<Tensor> image_results(const ImageFunction& f, std::vector<Tensor> inputs, TensorOptions options,
                                  bool x_channels_last, bool cotangent_channels_last) {
  for (Tensor& input : inputs) input = input.copy(options);
  if (x_channels_last) inputs[0] = detail::channels_last(inputs[0]);
  for (const Tensor& input : inputs) input.set_wants_grad();
  Tape tape;
  std::vector results{f(inputs)};
  const Tensor cotangent = sin(to(arange(results[0].numel()), DType::fp32)).copy({DType::bf16});
  const Tensor dense = cotangent.reshaped(results[0].shape()).copy(options);
  const Gradients gradients =
      tape.backward({{results[0], cotangent_channels_last ? detail::channels_last(dense) : dense}});
  for (const Tensor& input : inputs) results.push_back(gradients[input]);
  return results;
}

void check_layouts(Device device, const ImageFunction& f, const std::vector<Shape>& shapes) {
  std::vector<Tensor> inputs;
  inputs.reserve(shapes.size());
  for (const Shape& shape : shapes) inputs.push_back(normal(shape, {DType::bf16}));
  const auto expected = image_results(f, inputs, {DType::fp64}, false, false);
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (const auto& [of_x, of_cotangent] : {std::pair(true, true), {true, false}, {false, true}}) {
      INFO(text(shapes[0], ' ', dtype, ", channels-last x: ", of_x, ", cotangent: ", of_cotangent));
      const auto got = image_results(f, inputs, {dtype, device}, of_x, of_cotangent);
      for (std::size_t k = 0; k < got.size(); ++k)
        CHECK(testing::relative_error(got[k], expected[k]) < (dtype == DType::bf16 ? 1e-2 : 1e-5));
      if (device == Device::cuda && dtype == DType::bf16 && of_x && shapes[0][1] % 8 == 0 &&
          kernel_limit() > KernelPath::general)
        CHECK(detail::is_channels_last(got[0]));
    }
  }
}

}  // namespace

DEVICE_TEST_CASE("batch_norm takes channels-last images and cotangents") {
  for (const Index channels : {5, 24, 264}) {
    const std::vector<Shape> shapes{{3, channels, 9, 7}, {channels}, {channels}};
    const Tensor running = full({channels}, 0.5);
    const auto training = [](auto in) { return batch_norm(in[0], {}, {}, in[1], in[2], {.training = true}); };
    const auto evaluating = [&](auto in) {
      const Tensor statistic = running.copy(in[0].options(widened(in[0].dtype())));
      return batch_norm(in[0], statistic, statistic, in[1], in[2]);
    };
    check_layouts(device, training, shapes);
    check_layouts(device, evaluating, shapes);
  }
}

DEVICE_TEST_CASE("pooling takes channels-last images and cotangents") {
  for (const Index channels : {5, 24}) {
    for (const auto pool : {max_pool2d, avg_pool2d}) {
      const std::vector<Shape> shapes{{2, channels, 9, 12}};
      check_layouts(device, [&](auto in) { return pool(in[0], 3, {.stride = 2, .padding = 1}, {}); }, shapes);
      check_layouts(device, [&](auto in) { return pool(in[0], {2, 4}, {.stride = {3, 1}}, {}); }, shapes);
    }
  }
}

DEVICE_TEST_CASE("convolutions take channels-last images and cotangents") {
  const auto convolved = [](Index groups) {
    return [groups](auto in) { return conv2d(in[0], in[1], in[2], {.stride = 2, .padding = 1, .groups = groups}); };
  };
  check_layouts(device, convolved(1), {{2, 16, 9, 8}, {24, 16, 3, 3}, {24}});
  check_layouts(device, convolved(1), {{2, 3, 9, 8}, {8, 3, 3, 3}, {8}});
  check_layouts(device, convolved(16), {{2, 16, 9, 8}, {16, 1, 3, 3}, {16}});
  check_layouts(device, [](auto in) { return conv_transpose2d(in[0], in[1], in[2], {.stride = 2}); },
                {{2, 16, 5, 4}, {16, 8, 3, 3}, {8}});
}

DEVICE_TEST_CASE("a copy between dense and channels-last is exact, whichever side has whole packs") {
  for (const Shape& shape : {Shape{2, 72, 10, 8}, Shape{2, 72, 7, 11}, Shape{3, 67, 8, 9}, Shape{1, 130, 9, 15}}) {
    const Tensor x = normal(shape, {DType::bf16}), moved = detail::channels_last(x.copy({DType::bf16, device}));
    CHECK(detail::channels_moved_last(moved).to_vector() == detail::channels_moved_last(x).to_vector());
    CHECK(testing::identical(moved.dense(), x));
  }
}
