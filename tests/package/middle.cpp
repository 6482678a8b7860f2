// Prints the name of each op that survived linking, and a last line from a destructor that runs after `main`.
#include <pullback/nn/layers.h>
#include <pullback/pullback.h>
#include <register_snake.h>

#include <cstdio>

#include "snake.h"

using namespace pb;

namespace {

/// Made before anything of the library's, and so destroyed after all of it. CUDA has shut down by then, so
/// what is on the GPU can only be dropped.
struct Survivor {
  Tensor x;
  std::optional<Linear> layer, on_default_device;

  ~Survivor() {
    if (layer && (*layer)(x).to_vector() == expected) std::puts("clean exit");
  }
  std::vector<double> expected;
} survivor;

const Tensor before_main = ones({4, 3}) + 1;

void check_kernels_are_linked() {
  Registry registry = builtin_ops();
  registry.add<ops::Add>();  // it throws if this file has a table of its own for the op
  register_snake(registry);
  for (const OpDef* op : registry.ops()) {
    if (op == &op_def<Snake>()) continue;
    const bool anywhere = op->forward.portable != nullptr || (op->compose != nullptr && op->forward.cpu == nullptr);
    require(anywhere || op->forward.cpu != nullptr, op->name, " lost its CPU kernel");
    const bool composed_on_gpu = anywhere || op == &registry.at("conv2d") || op == &registry.at("conv_transpose2d");
    require(composed_on_gpu || op->forward.cuda != nullptr || !PB_WITH_CUDA, op->name, " lost its CUDA kernel");
    std::puts(op->name);
  }
  require((registry.at("snake").forward.cuda != nullptr) == (PB_CUDA_KERNELS != 0), "snake has the wrong kernels");
}

void check_gradient(Device device) {
  const Tensor x = before_main.copy({.device = device}).set_wants_grad(), alpha = ones({3}, x.options());
  Tape tape;
  const double slope = sum(tape.backward(sum(snake(x, alpha)))[x]).item() / 12;
  require(std::abs(slope - (1 + std::sin(4.0))) < 1e-5, "snake's slope on ", device, " is ", slope);
}

void check_gpu_is_refused() {
  try {
    zeros({1}, {.device = Device::cuda});
  } catch (const Error& error) {
    require(std::string_view(error.what()).ends_with(why_no_cuda()), "the refusal gives no reason: ", error.what());
    return;
  }
  fail("a tensor was made on a GPU that is not there");
}

}  // namespace

void use_pullback() {
  check_kernels_are_linked();
  if (!has_cuda()) check_gpu_is_refused();
  check_gradient(Device::cpu);
  if (PB_CUDA_KERNELS && has_cuda()) check_gradient(Device::cuda);

  const Tensor x = before_main.copy({.device = default_device()});
  survivor.on_default_device.emplace(3, 2, x.options())(x).to_vector();
  survivor.x = before_main;
  survivor.expected = survivor.layer.emplace(3, 2, survivor.x.options())(survivor.x).to_vector();
}
