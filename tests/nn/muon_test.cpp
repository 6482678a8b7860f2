#include <pullback/core/generator.h>
#include <pullback/nn/layers.h>
#include <pullback/nn/muon.h>
#include <pullback/nn/stepper.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/loss.h>
#include <pullback/ops/unary.h>

#include "nn/wave.h"
#include "testing.h"

using namespace pb;
using namespace pb::testing;

namespace {

/// A step in which each parameter's gradient is a wave.
Tensor step_on_waves(Optimizer& optimizer, const NamedTensors& parameters, double frequency) {
  Gradients gradients;
  for (const auto& [name, w] : parameters)
    gradients.slot(w) = wave(w.shape(), frequency, w.options(widened(w.dtype())));
  return optimizer.step(gradients);
}

Tensor after_three_steps(const Shape& shape, TensorOptions options, const MuonOptions& rule) {
  const NamedTensors parameters{{"w", wave(shape, 1, options).set_wants_grad()}};
  Muon muon(parameters, rule);
  for (int step = 0; step < 3; ++step) step_on_waves(muon, parameters, 2 + step);
  return parameters.at("w").detached().reshaped({shape.numel()});
}

struct Network : Module {
  explicit Network(TensorOptions options)
      : a(child("a", Linear(8, 16, options))),
        b(child("b", Linear(16, 16, options))),
        c(child("c", Linear(16, 16, options))),
        head(child("head", Linear(16, 2, options))) {}
  Tensor operator()(const Tensor& x) const { return head(tanh(c(tanh(b(tanh(a(x))))))); }

  Child<Linear> a, b, c, head;
};

struct Mixed {
  Mixed(TensorOptions options, bool graph)
      : model((seed(1), options)), stepper(model, optimizer, loss(), {.graph = graph}) {
    optimizer.merge(std::make_unique<AdamW>(rest, AdamWOptions{.lr = 0.01}));
  }
  Stepper::Loss loss() {
    return [this](std::span<const Tensor> in) { return mse_loss(model(in[0]), in[1]); };
  }
  void step(double scale = 1) {
    const TensorOptions options = model.a->weight.options();
    stepper.step({wave({12, 8}, 1, options), scale * wave({12, 2}, 2, options)});
  }
  NamedTensors state() {
    NamedTensors all = optimizer.state();
    all.merge(model.state());
    return all;
  }

  Network model;
  NamedTensors rest = model.parameters();
  Muon optimizer{take_if(rest, [](auto name, auto& w) { return w.rank() == 2 && !name.starts_with("head"); }),
                 {.lr = 0.02, .clip_norm = 1}};
  Stepper stepper;
};

void check_same_state(Mixed& a, Mixed& b) {
  const NamedTensors expected = b.state();
  for (const auto& [name, tensor] : a.state()) CHECK_MESSAGE(identical(tensor, expected.at(name)), name);
}

}  // namespace

// The expected values are those of torch.optim.Muon in fp64, without its cast to bf16.
DEVICE_TEST_CASE("Muon follows PyTorch's, on tall and wide matrices") {
  const Tensor tall = tensor({0.6649113601024128, -0.831572177735136, 0.4324016727508713, -0.41230844375533865,
                              -0.026545819620233543, -1.0239230512368906});
  const Tensor wide = tensor({0.7968227689999212, -0.7395721360127543, 0.42154440249982916, -0.32126661813078294,
                              -0.07100683214007711, -1.0025293369492798});
  const MuonOptions other{
      .lr = 0.1, .momentum = 0.5, .nesterov = false, .ns_steps = 3, .scale = MuonScale::match_rms_adamw};
  CHECK_LT(relative_error(after_three_steps({3, 2}, widest(device), {.lr = 0.1}), tall), tolerance_of(device));
  CHECK_LT(relative_error(after_three_steps({2, 3}, widest(device), other), wide), tolerance_of(device));
  CHECK_LT(relative_error(after_three_steps({3, 2}, {DType::bf16, device}, {.lr = 0.1}), tall), 2e-2);
}

DEVICE_TEST_CASE("Muon moves each matrix of a batch as it would alone, and a zero gradient moves none") {
  const TensorOptions options = widest(device);
  const auto matrix = [&](const Shape& shape) { return zeros(shape, options).set_wants_grad(); };
  const NamedTensors all{{"a", matrix({5, 3})},
                         {"b", matrix({3, 5})},
                         {"c", matrix({5, 3})},
                         {"d", matrix({5, 3})},
                         {"e", matrix({0, 3})}};
  Gradients gradients;
  double size = 1;
  for (const auto& [name, w] : all) size *= 3, gradients.slot(w) = size * wave(w.shape(), size, options);
  fill(gradients[all.at("d")], 0);
  Muon(all).step(gradients);
  for (const auto& [name, w] : all) {
    const Tensor alone = matrix(w.shape());
    Gradients own;
    own.slot(alone) = gradients[w];
    Muon({{"w", alone}}).step(own);
    CHECK_LT(relative_error(w, alone), 10 * tolerance_of(device));
  }
  CHECK(all.at("d").to_vector() == std::vector(15, 0.0));
}

DEVICE_TEST_CASE("merged optimisers keep their rules and rates, and are clipped together") {
  const TensorOptions fp32{DType::fp32, device};
  const Tensor a = ones({1}, fp32).set_wants_grad(), b = ones({1}, fp32).set_wants_grad();
  Sgd sgd({{"a", a}}, {.lr = 2, .clip_norm = 1.25});
  sgd.merge(std::make_unique<Sgd>(NamedTensors{{"b", b}}, SgdOptions{.lr = 0.5, .momentum = 0.5, .weight_decay = 1}));
  sgd.set_lr(1);
  Gradients gradients;
  gradients.slot(a) = full({1}, 3, fp32);
  gradients.slot(b) = full({1}, 4, fp32);
  CHECK(sgd.step(gradients).item() == 5);
  CHECK(a.item() == 0.25);
  CHECK(b.item() == 0.5);
  CHECK(sgd.state().at("velocity.b").item() == 2);
  CHECK(!sgd.state().contains("velocity.a"));

  CHECK_ERROR(sgd.merge(std::make_unique<AdamW>(NamedTensors{{"again", b}})), "again", "two groups");
  CHECK_ERROR(sgd.merge(std::make_unique<AdamW>(NamedTensors{}, AdamWOptions{.clip_norm = 1})), "clip_norm", "1.25");
  sgd.set_lr(0);
  CHECK_ERROR(sgd.merge(std::make_unique<AdamW>(NamedTensors{})), "lr must be above 0");
}

DEVICE_TEST_CASE("Muon with AdamW learns in a stepper, skips bad steps, replays as a graph and resumes exactly") {
  const TempDir folder;
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    Mixed plain({dtype, device}, false), bumpy({dtype, device}, true), resumed({dtype, device}, true);
    double first = 0;
    for (int step = 0; step < 60; ++step) {
      plain.step();
      if (step == 0) first = plain.stepper.loss().item();
      bumpy.step(NAN);
      CHECK(!std::isfinite(bumpy.stepper.grad_norm().item()));
      bumpy.step();
      if (step == 49) save_safetensors(folder.path / "state", plain.state());
    }
    CHECK_LT(plain.stepper.loss().item(), first / 4);
    check_same_state(bumpy, plain);
    CHECK_EQ(bumpy.stepper.graph_count(), device == Device::cuda && !std::getenv("PULLBACK_NO_CACHE") ? 1 : 0);

    load_state(resumed.state(), folder.path / "state");
    for (int step = 50; step < 60; ++step) resumed.step();
    check_same_state(resumed, plain);
    CHECK(plain.state().contains("momentum.b.weight"));
    CHECK(plain.state().contains("v.head.weight"));
  }
}

TEST_CASE("Muon refuses what is not a matrix, and settings that make no sense") {
  CHECK_ERROR(Muon(Linear(2, 3).parameters()), "bias must be a matrix", "AdamW");
  CHECK_ERROR(Muon(NamedTensors{}).add_group({{"filters", ones({2, 2, 2})}}), "filters must be a matrix");
  CHECK_ERROR(Muon({}, {.momentum = 1}), "momentum");
  CHECK_ERROR(Muon({}, {.ns_steps = -1}), "ns_steps");
  CHECK_ERROR(Muon({}, {.eps = 0}), "eps");
}
