#include <pullback/nn/layers.h>
#include <pullback/nn/muon.h>
#include <pullback/nn/stepper.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/loss.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using testing::identical;
using testing::relative_error;

namespace {

struct Regressor : Module {
  Regressor(TensorOptions options, double dropout)
      : up(child("up", Linear(4, 16, options))),
        drop(child("drop", Dropout(dropout))),
        down(child("down", Linear(16, 2, options))) {}
  Tensor loss(std::span<const Tensor> in) const { return mse_loss(down(drop(relu(up(in[0])))), in[1]); }

  Child<Linear> up;
  Child<Dropout> drop;
  Child<Linear> down;
};

Regressor seeded_regressor(TensorOptions options, double dropout) {
  seed(1);
  return {options, dropout};
}

/// All start from the same weights and the same state of the generator.
struct Training {
  Training(TensorOptions options, double dropout, const StepperOptions& how)
      : model(seeded_regressor(options, dropout)), stepper(model, optimizer, counted_loss(), how) {}
  Stepper::Loss counted_loss() {
    return [this](std::span<const Tensor> in) {
      ++calls;
      return model.loss(in);
    };
  }

  Regressor model;
  AdamW optimizer{model.parameters(), {.lr = 0.01}};
  Stepper stepper;
  int calls = 0;
};

/// On the CPU.
MicroBatch rows(Index count, DType dtype = DType::fp32) {
  return {{normal({count, 4}, {dtype}), normal({count, 2}, {dtype})}, count};
}

MicroBatch part_of(const MicroBatch& whole, Index start, Index count) {
  return {{whole.inputs[0].narrowed(0, start, count), whole.inputs[1].narrowed(0, start, count)}, count};
}

bool same_weights(const Module& a, const Module& b) {
  const NamedTensors theirs = b.parameters();
  return std::ranges::all_of(a.parameters(), [&](const auto& p) { return identical(p.second, theirs.at(p.first)); });
}

}  // namespace

DEVICE_TEST_CASE("a stepper gives the bits of a loop written out, whatever changes between steps") {
  const auto change = [](Training& run, int step) {
    run.optimizer.set_lr(0.01 / (step + 1));
    if (step == 8) run.model.drop->set_training(false);
    if (step == 16) run.model.up->set_frozen();
  };
  constexpr int steps = 24;
  Training by_hand({.device = device}, 0.25, {});
  std::vector<double> losses;
  for (int step = 0; step < steps; ++step) {
    change(by_hand, step);
    std::vector<Tensor> in = rows(3 + step % 2).inputs;
    for (Tensor& input : in) input = input.copy({.device = device});
    Tape tape;
    const Tensor loss = by_hand.model.loss(in);
    by_hand.optimizer.step(tape.backward(loss));
    losses.push_back(loss.item());
  }

  Training run({.device = device}, 0.25, {.graph = true});
  for (int step = 0; step < steps; ++step) {
    change(run, step);
    run.stepper.step(rows(3 + step % 2).inputs);
    CHECK_EQ(run.stepper.loss().item(), losses[step]);
  }
  CHECK(same_weights(run.model, by_hand.model));
  // Two shapes in each of three states, each run eagerly once and captured once.
  const bool has_graphs = device == Device::cuda && !std::getenv("PULLBACK_NO_CACHE");
  CHECK_EQ(run.stepper.graph_count(), has_graphs ? 6 : 0);
  CHECK_EQ(run.calls, has_graphs ? 12 : steps);
}

DEVICE_TEST_CASE("unequal micro-batches give a stepper the step of one large batch") {
  const TensorOptions options{device == Device::cpu ? DType::fp64 : DType::fp32, device};
  const double tolerance = device == Device::cpu ? 1e-12 : 1e-5;
  Training whole(options, 0, {}), split(options, 0, {.accumulate = true, .graph = true});
  for (int step = 0; step < 4; ++step) {
    const MicroBatch all = rows(9, options.dtype);
    whole.stepper.step(all.inputs);
    const std::array parts{part_of(all, 0, 2), part_of(all, 2, 0), part_of(all, 2, 7)};
    CHECK_EQ(split.stepper.step(parts), 9);
    CHECK_LT(relative_error(split.stepper.loss(), whole.stepper.loss()), tolerance);
    CHECK_LT(relative_error(split.stepper.grad_norm(), whole.stepper.grad_norm()), tolerance);
  }
  CHECK_EQ(split.stepper.loss().dtype(), options.dtype);
}

DEVICE_TEST_CASE("a stepper's dry run, and a step that is not finite, change nothing") {
  for (const bool accumulate : {false, true}) {
    Training run({.device = device}, 0, {.accumulate = accumulate, .graph = true}),
        clean({.device = device}, 0, {.accumulate = accumulate});
    const MicroBatch good = rows(5), bad = rows(5);
    fill(bad.inputs[1], NAN);
    run.stepper.dry_run(good.inputs);
    for (int step = 0; step < 3; ++step) {
      for (Training* each : {&run, &clean}) each->stepper.step(good.inputs);
      run.stepper.step(bad.inputs);
      CHECK(!std::isfinite(run.stepper.grad_norm().item()));
    }
    CHECK(same_weights(run.model, clean.model));
  }
}

DEVICE_TEST_CASE("running statistics count a stepper's steps, and not its dry runs") {
  for (const bool accumulate : {false, true}) {
    const BatchNorm norm(2, {.device = device}, {.momentum = 0.5});
    Sgd optimizer(norm.parameters());
    const auto loss = [&](std::span<const Tensor> in) { return mse_loss(norm(in[0]), in[0]); };
    Stepper stepper(norm, optimizer, loss, {.accumulate = accumulate, .graph = true});
    const std::vector batch{full({4, 2}, 8)};
    for (int step = 0; step < 3; ++step) {
      stepper.dry_run(batch);
      stepper.step(batch);
    }
    CHECK_EQ(norm.num_batches_tracked.item(), 3);
    CHECK_LT(relative_error(norm.running_mean, full({2}, 7)), 1e-6);
  }
}

DEVICE_TEST_CASE("running statistics count a batch once, though its step runs out of memory and is tried again") {
  for (const bool accumulate : {false, true}) {
    const BatchNorm norm(2, {.device = device}, {.momentum = 0.5});
    Sgd optimizer(norm.parameters());
    Index short_of_rows = 0;
    const auto loss = [&](std::span<const Tensor> in) {
      const Tensor y = recompute([&, x = in[0]] { return norm(x); });
      if (y.size(0) == short_of_rows) {
        short_of_rows = 0;
        fail<OutOfMemory>("no room");
      }
      return mse_loss(y, in[0]);
    };
    Stepper stepper(norm, optimizer, loss, {.accumulate = accumulate, .graph = true});
    int batches = 0;
    for (const Index count : {3, 3, 3, 5}) {  // with graphs, the last follows a replay
      std::vector<MicroBatch> parts(accumulate ? 1 : 0, {{full({4, 2}, 8)}, 4});
      parts.push_back({{full({count, 2}, 8)}, count});
      if (batches == 0 || count == 5) short_of_rows = count;
      try {
        stepper.step(parts);
      } catch (const OutOfMemory&) {  // only a stepper that has graphs to free tries again by itself
        stepper.step(parts);
      }
      batches += static_cast<int>(parts.size());
      CHECK_EQ(short_of_rows, 0);
      CHECK_EQ(norm.num_batches_tracked.item(), batches);
      CHECK_LT(relative_error(norm.running_mean, full({2}, 8 - std::ldexp(8, -batches))), 1e-6);
      CHECK_LT(relative_error(norm.running_var, full({2}, std::ldexp(1, -batches))), 1e-6);
    }
  }
}

DEVICE_TEST_CASE("a skipped step leaves running statistics as they were") {
  for (const bool accumulate : {false, true}) {
    const BatchNorm norm(2, {.device = device}, {.momentum = 0.5});
    const Tensor own = zeros({2}, {.device = device});
    Sgd optimizer(norm.parameters(), {.lr = 0});
    const auto loss = [&](std::span<const Tensor> in) {
      const Tensor y = norm(in[0]), first = own.narrowed(0, 0, 1);
      update_state(first, first + mean(y) + 1);  // y is 0, and has a history
      return mse_loss(y, in[1]);
    };
    Stepper stepper(norm, optimizer, loss, {.accumulate = accumulate, .graph = true});
    int taken = 0;
    for (const bool finite : {false, true, false, true, false}) {
      stepper.step({full({4, 2}, 8), full({4, 2}, finite ? 1 : std::nan(""))});
      taken += finite ? 1 : 0;
      CHECK_EQ(norm.num_batches_tracked.item(), taken);
      CHECK_EQ(mean(norm.running_mean).item(), doctest::Approx(8 - std::ldexp(8, -taken)));
      CHECK_EQ(sum(own).item(), doctest::Approx(taken).epsilon(1e-3));
    }
  }
}

TEST_CASE("overlapping views of a state are rolled back at every attempt") {
  const Linear layer(2, 2, {});
  Sgd optimizer(layer.parameters());
  const Tensor whole = zeros({2}), part = whole.narrowed(0, 0, 1);
  std::array order{part, whole};
  Stepper stepper(layer, optimizer, [&](auto /*in*/) -> Tensor {
    for (const Tensor& state : order) update_state(state, state + 1);
    fail<OutOfMemory>("no room");
  });
  for (int attempt = 0; attempt < 3; ++attempt) {
    CHECK_THROWS_AS(stepper.step({whole}), OutOfMemory);
    CHECK(identical(whole, zeros({2})));
    std::ranges::reverse(order);
  }
}

TEST_CASE("a step of merged optimisers that runs out of memory, at any limit, has changed nothing") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Linear layer(48, 64, {dtype});
    AdamW optimizer({{"bias", layer.bias}}, {.clip_norm = 1});
    optimizer.merge(std::make_unique<Muon>(NamedTensors{{"weight", layer.weight}}));
    Stepper stepper(layer, optimizer, [&](auto in) { return mean(square(layer(in[0]))); });
    const Tensor x = ones({2, 48}, {dtype});
    NamedTensors state = optimizer.state(), before;
    state.merge(layer.parameters());
    for (const auto& [name, tensor] : state) before[name] = tensor.copy();
    const auto fits = [&](Index bytes) {
      set_memory_limit(Device::cpu, memory_stats(Device::cpu).live + bytes);
      std::string error;
      bool ran_out = false;
      try {
        stepper.step({x});
      } catch (const Error& thrown) {
        ran_out = dynamic_cast<const OutOfMemory*>(&thrown) != nullptr;
        if (!ran_out) error = thrown.what();
      }
      set_memory_limit(Device::cpu, 0);
      CHECK_EQ(error, "");
      return !ran_out;
    };
    Index bytes = 1024;
    for (; !fits(bytes); bytes += 1024) {
      CHECK(std::ranges::all_of(state, [&](const auto& x) { return identical(x.second, before.at(x.first)); }));
    }
    CHECK_GT(bytes, layer.weight.bytes());
    CHECK_EQ(state.at("steps.1.weight").item(), 1);
  }
}

DEVICE_TEST_CASE("a rule that runs out of memory after a write says so, and is not tried again") {
  struct Halving : Optimizer {
    explicit Halving(const NamedTensors& parameters) : Optimizer(1, 0, {}) { add_group(parameters); }
    void apply(const Update& update, Location /*where*/) override {
      for (int i = 0; i < 2; ++i) {
        if (i == fails_at) fail<OutOfMemory>("no room");
        assign(update.weights[i], update.weights[i] / 2);
      }
    }
    int fails_at = 0;
  };
  const Linear layer(2, 2, {.device = device});
  fill(layer.bias, 8);
  Halving optimizer(layer.parameters());
  Stepper stepper(layer, optimizer, [&](auto in) { return mean(layer(in[0])); }, {.graph = true});
  CHECK_THROWS_AS(stepper.step({ones({1, 2})}), OutOfMemory);
  CHECK_EQ(optimizer.state().at("steps.0.bias").item(), 0);
  optimizer.fails_at = -1;
  stepper.step({ones({1, 2})});
  optimizer.fails_at = 1;
  CHECK_ERROR(stepper.step({ones({3, 2})}), "partly applied", "no room");
  CHECK_EQ(mean(layer.bias).item(), 2);
}

TEST_CASE("a stepper refuses what it cannot do") {
  Training run({}, 0, {});
  CHECK_ERROR(run.stepper.step(std::array{rows(2), rows(2)}), "accumulate", "got 2");
  CHECK_ERROR(run.stepper.step(std::array{MicroBatch{rows(2).inputs, -2}}), "-2 items");
  CHECK_ERROR(Stepper(Dropout(0.5), run.optimizer, run.counted_loss()), "no parameters");
}
