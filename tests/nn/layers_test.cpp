#include <pullback/nn/layers.h>
#include <pullback/nn/stepper.h>
#include <pullback/pullback.h>

#include "nn/wave.h"
#include "testing.h"

using namespace pb;
using namespace pb::testing;

namespace {

std::string contents_of(const Module& module) {
  std::vector<std::string> all;
  for (const auto& [name, tensor] : module.state()) all.push_back(text(name, ' ', tensor));
  return comma_separated(all);
}

}  // namespace

DEVICE_TEST_CASE("BatchNorm learns its statistics in training, and uses them in evaluation") {
  const TensorOptions options = widest(device);
  const auto check = [&](const Tensor& got, const std::vector<double>& expected) {
    CHECK_LT(relative_error(got, tensor(expected, got.shape())), tolerance_of(device));
  };
  const BatchNorm norm(2, options, {.momentum = 0.25, .eps = 0}), loaded(2, options, {.eps = 0});
  const Tensor x = reshape(to(tensor({1.0, -2.0, 7.0, 2.0}), options), {2, 2});
  check(norm(x), {-1, -1, 1, 1});
  check(norm.running_mean, {1, 0});
  check(norm.running_var, {5.25, 2.75});

  const TempDir folder;
  norm.save(folder.path / "norm");
  loaded.load(folder.path / "norm");
  loaded.set_training(false);
  check(loaded(x), {0, -2 / std::sqrt(2.75), 6 / std::sqrt(5.25), 2 / std::sqrt(2.75)});
  check(loaded.running_mean, {1, 0});
  CHECK(loaded.num_batches_tracked.item() == 1);
}

DEVICE_TEST_CASE("BatchNorm counts each batch once, in a graph or a recomputed block, and ignores one with NaN") {
  const TensorOptions bf16{DType::bf16, device};
  const BatchNorm plain(3, bf16), stepped(3, bf16);
  Sgd sgd(stepped.parameters());
  const auto loss = [&](std::span<const Tensor> in) { return sum(recompute([&, x = in[0]] { return stepped(x); })); };
  Stepper stepper(stepped, sgd, loss, {.graph = true});
  for (int step = 1; step <= 4; ++step) {
    const Tensor x = wave({4, 3, 5}, step, bf16);
    plain(x);
    stepper.step({x});
  }
  CHECK(stepped.num_batches_tracked.item() == 4);
  stepper.step({full({4, 3, 5}, NAN, bf16)});
  CHECK(identical(stepped.running_mean, plain.running_mean));
  CHECK(identical(stepped.running_var, plain.running_var));
}

DEVICE_TEST_CASE("BatchNorm may train between a call in evaluation and its backward pass") {
  const BatchNorm norm(1, {.device = device}, {.eps = 0});
  const Tensor x = tensor(std::array<float, 2>{1, 5}, {2, 1}, device).set_wants_grad();
  Tape tape;
  norm.set_training(false);
  const Tensor loss = sum(norm(x));
  norm.set_training();
  norm(x);
  CHECK(tape.backward(loss)[x].to_vector() == std::vector<double>{1, 1});
}

TEST_CASE("layers have PyTorch's tensors") {
  CHECK_EQ(contents_of(BatchNorm(3, {DType::bf16})),
           "bias bf16[3], num_batches_tracked int64[], running_mean fp32[3], running_var fp32[3], weight bf16[3]");
  CHECK(BatchNorm(3, {}, {.affine = false}).parameters().empty());
  CHECK_EQ(contents_of(GroupNorm(2, 6)), "bias fp32[6], weight fp32[6]");
  CHECK_EQ(contents_of(Conv1d(4, 6, 3, {}, {.groups = 2})), "bias fp32[6], weight fp32[6, 2, 3]");
  CHECK_EQ(contents_of(ConvTranspose2d(4, 6, {3, 5}, {}, {.groups = 2, .bias = false})), "weight fp32[4, 3, 3, 5]");
}

DEVICE_TEST_CASE("layers hand each of their options to their op") {
  const TensorOptions options = widest(device);
  const Tensor x = wave({2, 4, 9}, 1, options), images = wave({2, 4, 5, 3}, 1, options);
  const Conv1d conv(4, 6, 2, options, {.stride = 3, .padding = 1, .dilation = 4, .groups = 2});
  const ConvTranspose2d up(4, 6, 2, options,
                           {.stride = 5, .padding = 1, .output_padding = 3, .dilation = 4, .groups = 2});
  const GroupNorm norm(2, 4, options, {.eps = 0.5});
  for (const Tensor& w : {conv.bias, up.bias, norm.weight, norm.bias}) assign(w, wave(w.shape(), 1, options) + w);
  CHECK(identical(conv(x), conv1d(x, conv.weight, conv.bias, {3, 1, 4, 2})));
  CHECK(identical(up(images), conv_transpose2d(images, up.weight, up.bias, {5, 1, 3, 4, 2})));
  CHECK(identical(norm(images), group_norm(images, 2, norm.weight, norm.bias, 0.5)));
}

TEST_CASE("layers refuse sizes that do not fit") {
  CHECK_ERROR(Conv1d(4, 6, 3, {}, {.groups = 4}), "Conv1d: groups");
  CHECK_ERROR(ConvTranspose2d(4, 6, 3, {}, {.groups = 0}), "ConvTranspose2d: groups");
  CHECK_ERROR(GroupNorm(4, 6), "GroupNorm: groups");
  CHECK_ERROR(BatchNorm(4, {}, {.momentum = 2}), "BatchNorm: momentum");
}
