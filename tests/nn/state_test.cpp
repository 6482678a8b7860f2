// Modes, buffers, target networks, partial loads and groups by name.
#include <pullback/nn/layers.h>
#include <pullback/nn/optimizer.h>
#include <pullback/pullback.h>

#include "testing.h"

using namespace pb;
using testing::identical;

namespace {

struct Net : Module {
  explicit Net(TensorOptions options = {})
      : conv(child("conv", Conv2d(2, 4, {1, 3}, options, {.stride = 2, .groups = 2, .bias = false}))),
        drop(child("drop", Dropout(0.5))),
        head(child("head", Linear(4, 3, options))),
        calls(buffer("calls", zeros({}, {DType::int64, options.device}))) {}

  Tensor operator()(const Tensor& x) const {
    if (is_training()) assign(calls, calls + 1);
    return head(drop(mean(conv(x), {2, 3})));
  }

  Child<Conv2d> conv;
  Child<Dropout> drop;
  Child<Linear> head;
  Tensor calls;
};

NamedTensors snapshot(const Module& module) {
  NamedTensors copies = module.state();
  for (auto& [name, tensor] : copies) tensor = tensor.copy();
  return copies;
}

bool holds(const Module& module, const NamedTensors& expected) {
  return std::ranges::all_of(module.state(), [&](auto& p) { return identical(p.second, expected.at(p.first)); });
}

}  // namespace

TEST_CASE("the Conv2d and Dropout modules pass on and check their settings") {
  const Net net;
  CHECK(net.conv->weight.shape() == Shape{4, 1, 1, 3});
  CHECK(!net.conv->bias.defined());
  CHECK(net.conv(ones({5, 2, 4, 7})).shape() == Shape{5, 4, 2, 3});
  CHECK_ERROR(Conv2d(3, 4, 1, {}, {.groups = 2}), "Conv2d", "groups");
  CHECK_ERROR(Dropout(2), "Dropout", "p must");
}

DEVICE_TEST_CASE("the mode reaches every child, through any copy of the handle") {
  const Net net({.device = device}), copy = net;  // NOLINT(performance-unnecessary-copy-initialization)
  const Tensor x = normal({16, 2, 3, 3}, {.device = device});
  CHECK(!identical(net(x), net(x)));
  copy.set_training(false);
  CHECK(identical(net(x), net(x)));
  CHECK(net.calls.item() == 2);
  net.set_training();
  CHECK(copy.drop->is_training());
}

DEVICE_TEST_CASE("buffers are saved but not trained, and a partial load names what did not match") {
  const testing::TempDir folder;
  const Net saved({.device = device}), net({.device = device});
  saved.set_frozen(false);
  fill(saved.calls, 7);
  CHECK(!saved.parameters().contains("calls"));
  saved.save(folder.path / "all");
  net.load(folder.path / "all");
  CHECK(net.calls.item() == 7);

  const NamedTensors before = snapshot(net);
  const Tensor filters = ones({4, 1, 1, 3});
  const auto file = folder.path / "part";
  save_safetensors(file, {{"conv.weight", filters}, {"old", ones({1})}});
  CHECK_ERROR(net.load(file, {.allow_missing = true}), "old is not expected");
  CHECK_ERROR(net.load(file, {.allow_extra = true}), "calls is missing");
  CHECK(holds(net, before));
  const LoadResult result = net.load(file, {.allow_missing = true, .allow_extra = true});
  CHECK(comma_separated(result.missing) == "calls, head.bias, head.weight");
  CHECK(comma_separated(result.extra) == "old");
  CHECK(identical(net.conv->weight, filters));
  CHECK(identical(net.head->weight, before.at("head.weight")));
}

DEVICE_TEST_CASE("copying and blending check every name and shape before they write") {
  const Net source, net({.device = device});
  const NamedTensors before = snapshot(net);
  NamedTensors wrong = source.state();
  wrong["head.weight"] = ones({4});  // it would broadcast
  CHECK_ERROR(net.copy_from(wrong), "head.weight must be fp32[3, 4], got fp32[4]");
  CHECK_ERROR(net.copy_from(*source.head), "is missing");
  CHECK_ERROR(net.blend_from(*source.head, 0.5), "blend_from", "is missing");
  CHECK_ERROR(net.blend_from(source, 1.5), "rate");
  CHECK(holds(net, before));

  fill(source.calls, 9);
  net.blend_from(source, 0.25);
  const Tensor expected = 0.75 * to(before.at("head.weight"), Device::cpu) + 0.25 * source.head->weight;
  CHECK(testing::relative_error(net.head->weight, expected) < 1e-6);
  CHECK(net.calls.item() == 9);
  {
    const Tape recording;  // a copy is meant to leave gradients behind
    net.copy_from(source);
  }
  CHECK(holds(net, source.state()));

  const LayerNorm norm(2, {.device = device});
  norm.copy_from({{"weight", norm.bias}, {"bias", norm.weight}});
  CHECK(holds(norm, {{"weight", zeros({2})}, {"bias", ones({2})}}));
}

DEVICE_TEST_CASE("small blends add up in bf16, and masters and averages follow a copy") {
  const TensorOptions bf16{DType::bf16, device};
  const RmsNorm source(1, bf16), target(1, bf16);
  fill(source.weight, 2);
  for (int i = 0; i < 200; ++i) target.blend_from(source, 0.001);
  CHECK(std::abs(target.weight.item() - (2 - std::pow(0.999, 200))) < 1.0 / 256);
  target.copy_from({{"weight", tensor({4.0})}});
  target.blend_from(source, 0.5);
  CHECK(target.weight.item() == 3);

  Sgd optimizer(target.parameters(), {.lr = 0.5});
  target.copy_from(source);
  Tape tape;
  optimizer.step(tape.backward(sum(target.weight)));
  CHECK(target.weight.item() == 1.5);
}

DEVICE_TEST_CASE("Q-learning against a target network finds the values of a corridor") {
  // Action 0 stays and action 1 moves on. Leaving the last of 3 cells pays 1, and ends the episode.
  seed(0);
  const Embedding online(3, 2, {.device = device}), target(3, 2, {.device = device});
  target.copy_from(online);
  target.set_frozen();
  Sgd optimizer(online.parameters(), {.lr = 1});
  for (int step = 0; step < 200; ++step) {
    const Tensor cells = randint({16}, 0, 3, device), actions = categorical(zeros({16, 2}, {.device = device}));
    const Tensor next = cells + actions;
    Tape tape;
    const Tensor wanted = where(next == 3, 1, 0.5 * max(target(clamp(next, {}, 2)), -1));
    optimizer.step(tape.backward(mse_loss(sum(online(cells) * one_hot(actions, 2), -1), wanted)));
    target.blend_from(online, 0.2);
  }
  CHECK(testing::relative_error(reshape(target.weight, {6}), tensor({0.125, 0.25, 0.25, 0.5, 0.5, 1.0})) < 1e-3);
}

TEST_CASE("optimiser groups can be chosen by name") {
  const Net net;
  const NamedTensors before = snapshot(net);
  NamedTensors rest = net.parameters();
  const NamedTensors head =
      take_if(rest, [](std::string_view name, const Tensor&) { return name.starts_with("head."); });
  Sgd optimizer(rest, {.lr = 1});
  optimizer.add_group(head, {.lr_scale = 0.25});
  Tape tape;
  optimizer.step(tape.backward(sum(net.conv->weight) + sum(net.head->weight)));
  CHECK(identical(net.conv->weight, before.at("conv.weight") - 1));
  CHECK(identical(net.head->weight, before.at("head.weight") - 0.25));

  Sgd by_child(net.conv->parameters());
  CHECK_ERROR(by_child.add_group(net.head->parameters()), "named weight", "take_if");
}
