#include "resnet_benchmark.h"

#include <pullback/nn/init.h>
#include <pullback/nn/layers.h>
#include <pullback/nn/stepper.h>
#include <pullback/pullback.h>

namespace pb::cli {
namespace {

struct NormalizedConv : Module {
  NormalizedConv(Index inputs, Index outputs, Index kernel, Index stride, TensorOptions options)
      : conv(child("conv",
                   Conv2d(inputs, outputs, kernel, options, {.stride = stride, .padding = kernel / 2, .bias = false}))),
        norm(child("norm", BatchNorm(outputs, options))) {
    kaiming_normal_(conv->weight, {.fan = Fan::out});
  }

  Tensor operator()(const Tensor& x) const { return norm(conv(x)); }

  Child<Conv2d> conv;
  Child<BatchNorm> norm;
};

/// The layers of examples/resnet.
struct ResNet18 : Module {
  ResNet18(TensorOptions options, Index classes)
      : stem(child("stem", NormalizedConv(3, 64, 7, 2, options))), head(child("head", Linear(512, classes, options))) {
    Index inputs = 64;
    for (const Index width : {64, 64, 128, 128, 256, 256, 512, 512}) {
      const auto layer = [&](const char* name, Index from, Index kernel) {
        return child(text(name, blocks.size()), NormalizedConv(from, width, kernel, width / from, options));
      };
      blocks.push_back({layer("first", inputs, 3), layer("second", width, 3),
                        width > inputs ? layer("shortcut", inputs, 1) : Child<NormalizedConv>()});
      inputs = width;
    }
  }

  Tensor operator()(const Tensor& images) const {
    Tensor x = max_pool2d(relu(stem(images)), 3, {.stride = 2, .padding = 1});
    for (const auto& [first, second, shortcut] : blocks)
      x = relu(second(relu(first(x))) + (shortcut ? shortcut(x) : x));
    return head(mean(x, {2, 3}));
  }

  Child<NormalizedConv> stem;
  Child<Linear> head;
  std::vector<std::array<Child<NormalizedConv>, 3>> blocks;
};

struct ResNetTraining {
  static constexpr Index batch = 256, side = 224, classes = 1000;
  /// Three products for each multiply-add of the forward, but the images get no gradient.
  static constexpr double flop_per_image = 2 * (3 * 1.814e9 - 0.118e9);

  explicit ResNetTraining(TensorOptions options)
      : model(options, classes),
        optimizer(model.parameters(), {.clip_norm = 1}),
        stepper(model, optimizer, [this](auto in) { return cross_entropy(model(in[0]), in[1]); }, {.graph = true}),
        images(normal({batch, 3, side, side}, options)),
        labels(randint({batch}, 0, classes, options.device)) {}

  /// Of the step before, so that the wait is not timed.
  void require_gradient() const {
    const double norm = stepper.grad_norm().item();
    require(norm > 0 && std::isfinite(norm), "the norm of the gradient is ", norm, ", so the time would mean nothing");
  }

  ResNet18 model;
  AdamW optimizer;
  Stepper stepper;
  Tensor images, labels;
};

}  // namespace

Benchmark resnet_benchmark() {
  const auto make = [](TensorOptions options) {
    const auto training = std::make_shared<ResNetTraining>(options);
    const auto step = [training] { training->stepper.step({training->images, training->labels}); };
    step();
    return Workload{.run = step,
                    .prepare = [training] { training->require_gradient(); },
                    .work = {.flop = ResNetTraining::batch * ResNetTraining::flop_per_image}};
  };
  return {.name = "resnet18", .phase = "step", .make = make, .device = Device::cuda};
}

}  // namespace pb::cli
