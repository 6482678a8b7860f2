#include <pullback/autograd/tape.h>
#include <pullback/core/graph.h>
#include <pullback/nn/optimizer.h>
#include <pullback/nn/schedule.h>
#include <pullback/nn/state.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/random.h>
#include <pullback/ops/unary.h>

#include <cmath>

#include "testing.h"

using namespace pb;
using testing::identical;
using testing::relative_error;

namespace {

Tensor values(const std::vector<double>& all, TensorOptions options) {
  return tensor(all, {std::ssize(all)}).copy(options);
}

Gradients gradients_of(const std::vector<std::pair<Tensor, Tensor>>& pairs) {
  Gradients made;
  for (const auto& [weight, gradient] : pairs) made.slot(weight) = gradient;
  return made;
}

/// Three steps from w = (1, -2, 0.5). The second gradient has norm 13, and the third step half the rate.
void three_steps(Optimizer& optimizer, const Tensor& w) {
  optimizer.step(gradients_of({{w, values({0.5, -2, 0}, w.options())}}));
  CHECK(optimizer.step(gradients_of({{w, values({3, 4, -12}, w.options())}})).item() == 13);
  optimizer.set_lr(0.05);
  optimizer.step(gradients_of({{w, values({-0.1, 0.2, 0.2}, w.options())}}));
}

/// w -= lr (the mean of the gradients so far). It knows nothing of masters, clipping or skipping.
class MeanDescent : public Optimizer {
 public:
  MeanDescent(const NamedTensors& parameters, double lr, double clip_norm) : Optimizer(lr, 0, {"sum"}, clip_norm) {
    add_group(parameters);
  }

 private:
  void apply(const Update& update, Location /*where*/) override {
    for (std::size_t i = 0; i < update.weights.size(); ++i) {
      const Tensor &w = update.weights[i], &sum = update.moments[0][i];
      assign(sum, sum + update.gradients[i]);
      assign(w, w - update.lr * sum / update.steps[i]);
    }
  }
};

void check_rule(Device device, bool in_graph) {
  const Tensor w = ones({2}, {DType::bf16, device}).set_wants_grad(), gradient = zeros({2}, {DType::fp32, device});
  MeanDescent optimizer({{"w", w}}, 0x1p-11, 1);
  std::optional<Graph> graph;
  if (in_graph) graph.emplace([&] { optimizer.step(gradients_of({{w, gradient}})); });
  for (int step = 0; step < 64; ++step) {
    for (const double g : {double{NAN}, HUGE_VAL, 8.0}) {
      assign(gradient, values({g, 0}, gradient.options()));
      in_graph ? optimizer.replay(*graph) : static_cast<void>(optimizer.step(gradients_of({{w, gradient}})));
    }
  }
  CHECK(w.to_vector() == std::vector{1 - 0x1p-5, 1.0});
  CHECK(optimizer.state().at("sum.w").to_vector() == std::vector{64.0, 0.0});
  CHECK(optimizer.state().at("steps.0.w").item() == 64);
}

}  // namespace

DEVICE_TEST_CASE("a rule of one's own gets skipping, clipping, masters and step counts") { check_rule(device, false); }

GPU_TEST_CASE("a rule of one's own skips in a graph too") { check_rule(Device::cuda, true); }

DEVICE_TEST_CASE("a parameter that joins AdamW late first moves by the learning rate") {
  const TensorOptions fp32{DType::fp32, device};
  const Tensor early = zeros({1}, fp32).set_wants_grad(), unreached = zeros({1}, fp32).set_wants_grad();
  const Tensor thawed = zeros({1}, fp32), slope = ones({1}, fp32);
  const NamedTensors all{{"early", early}, {"thawed", thawed}, {"unreached", unreached}};
  AdamW adamw(all, {.lr = 0.5, .weight_decay = 0});
  for (int step = 0; step < 300; ++step) adamw.step(gradients_of({{early, slope}}));
  thawed.set_wants_grad();

  const testing::TempDir folder;
  AdamW resumed(all, {.lr = 0.5, .weight_decay = 0});
  Optimizer* optimizer = &resumed;
  SUBCASE("in one process") { optimizer = &adamw; }
  SUBCASE("after resuming") {
    save_safetensors(folder.path / "state", adamw.state());
    load_state(resumed.state(), folder.path / "state");
  }
  SUBCASE("after resuming from format 1, which has one count for a group") {
    NamedTensors stored{{"optimizer.steps.0", tensor<Index>({300}).reshaped({})}}, state;
    stored["optimizer.steps.1"] = zeros({}, {DType::int64});  // of a group that is all frozen
    for (const auto& [name, value] : adamw.state()) {
      if (!name.starts_with("steps.")) stored["optimizer." + name] = value;
    }
    for (const auto& [name, value] : resumed.state()) state["optimizer." + name] = value;
    save_safetensors(folder.path / "state", stored);
    load_state(state, folder.path / "state");
  }
  optimizer->step(gradients_of({{early, slope}, {thawed, slope}, {unreached, slope}}));
  CHECK(early.item() == doctest::Approx(-150.5).epsilon(1e-5));
  CHECK(thawed.item() == doctest::Approx(-0.5));
  CHECK(unreached.item() == doctest::Approx(-0.5));
}

// The expected values come from the papers' formulas, evaluated apart from this library in fp64.
DEVICE_TEST_CASE("AdamW and SGD follow their formulas") {
  for (const DType dtype : {DType::fp32, DType::fp64}) {
    if (dtype == DType::fp64 && device == Device::cuda) continue;
    const double tolerance = dtype == DType::fp64 ? 1e-14 : 1e-6;
    const Tensor a = values({1, -2, 0.5}, {dtype, device}).set_wants_grad(), b = a.copy().set_wants_grad();
    AdamW adamw({{"w", a}}, {.lr = 0.1, .beta2 = 0.99, .eps = 1e-3, .weight_decay = 0.1, .clip_norm = 5});
    three_steps(adamw, a);
    CHECK(relative_error(a, tensor({0.7486895933184654, -1.8438183620284325, 0.5887924128716862})) < tolerance);
    CHECK(adamw.state().at("m.w").dtype() == dtype);

    Sgd sgd({{"w", b}}, {.lr = 0.1, .momentum = 0.9, .weight_decay = 0.1, .clip_norm = 5});
    three_steps(sgd, b);
    CHECK(relative_error(b, tensor({0.6819562307692306, -1.6915766923076923, 1.135792826923077})) < tolerance);
  }
}

DEVICE_TEST_CASE("updates below half an ulp of a bf16 weight add up") {
  const Tensor a = ones({9}, {DType::bf16, device}).set_wants_grad(), b = a.copy().set_wants_grad();
  const Tensor gradient = ones({9}, {DType::fp32, device});
  AdamW adamw({{"w", a}}, {.lr = 0x1p-11, .weight_decay = 0});
  Sgd sgd({{"w", b}}, {.lr = 0x1p-11});
  for (int step = 1; step <= 64; ++step) {
    adamw.step(gradients_of({{a, gradient}}));
    sgd.step(gradients_of({{b, gradient}}));
    if (step == 1) CHECK(a.to_vector() == std::vector(9, 1.0));
  }
  CHECK(a.to_vector() == std::vector(9, 1 - 0x1p-5));
  CHECK(b.to_vector() == std::vector(9, 1 - 0x1p-5));

  fill(b, 3);
  sgd.set_lr(1);
  sgd.step(gradients_of({{b, gradient}}));
  CHECK_MESSAGE(b.to_vector() == std::vector(9, 2.0), "the master must follow a write to its weight");
}

DEVICE_TEST_CASE("an optimizer takes empty, strided, tied, frozen and unreached parameters") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const TensorOptions options{dtype, device}, wide{DType::fp32, device};
    const Tensor base = values({1, 2, 3, 4, 5, 6}, options), strided = base.view({3}, {2}, 1).set_wants_grad();
    const Tensor none = empty({0, 4}, options).set_wants_grad(), tied = ones({1}, options).set_wants_grad();
    const Tensor unreached = ones({1}, options).set_wants_grad(), frozen = ones({1}, options);
    Sgd sgd({{"a", none}, {"b", strided}, {"c", tied}, {"d", tied}, {"e", unreached}, {"f", frozen}},
            {.lr = 0.5, .weight_decay = 1});
    const Gradients gradients = gradients_of({{none, empty({0, 4}, wide)},
                                              {strided, values({0, 2, 4}, wide)},
                                              {tied, values({4}, wide)},
                                              {frozen, values({8}, wide)}});
    CHECK(sgd.step(gradients).item() == 6);
    CHECK(base.to_vector() == std::vector<double>{1, 1, 3, 1, 5, 1});
    CHECK(tied.item() == -1.5);
    CHECK(unreached.item() == 1);
    CHECK(frozen.item() == 1);
    CHECK(sgd.step({}).item() == 0);

    frozen.set_wants_grad();
    sgd.step(gradients);
    CHECK(frozen.item() == -3.5);
  }
}

DEVICE_TEST_CASE("groups have their own rate and decay, and one norm") {
  const TensorOptions fp32{DType::fp32, device};
  const Tensor a = ones({1}, fp32).set_wants_grad(), b = ones({1}, {DType::bf16, device}).set_wants_grad();
  Sgd sgd({{"a", a}}, {.lr = 1, .weight_decay = 0.25, .clip_norm = 1.25});
  sgd.add_group({{"b", b}}, {.lr_scale = 0.5, .weight_decay = 0});
  CHECK(sgd.step(gradients_of({{a, values({3}, fp32)}, {b, values({4}, fp32)}})).item() == 5);
  CHECK(a.item() == 0);
  CHECK(b.item() == 0.5);

  CHECK_ERROR(sgd.add_group({{"again", a}}), "again", "two groups");
  CHECK_ERROR(sgd.add_group({{"spread", a.expanded({4})}}), "spread", "share memory");
  CHECK_ERROR(sgd.set_lr(-1), "lr");
}

DEVICE_TEST_CASE("a gradient that is not finite changes nothing") {
  const TensorOptions fp32{DType::fp32, device};
  const Tensor w = values({1, 2}, {DType::bf16, device}).set_wants_grad();
  AdamW adamw({{"w", w}}, {.lr = 0.5, .clip_norm = 1});
  adamw.step(gradients_of({{w, values({1, 1}, fp32)}}));
  NamedTensors before = adamw.state();
  for (auto& [name, tensor] : before) tensor = tensor.copy();
  const Tensor weight = w.copy();
  for (const double bad : {NAN, INFINITY}) {
    CHECK(!std::isfinite(adamw.step(gradients_of({{w, values({1, bad}, fp32)}})).item()));
    CHECK(identical(w, weight));
    for (const auto& [name, tensor] : adamw.state()) CHECK(identical(tensor, before.at(name)));
  }
}

DEVICE_TEST_CASE("an optimizer resumes exactly, whichever part is loaded first") {
  const testing::TempDir folder;
  const TensorOptions bf16{DType::bf16, device};
  const Tensor w = normal({37}, bf16).set_wants_grad(), gradient = normal({37}, {DType::fp32, device});
  AdamW adamw({{"w", w}});
  for (int step = 0; step < 3; ++step) adamw.step(gradients_of({{w, gradient}}));
  save_safetensors(folder.path / "weights", {{"w", w}});
  save_safetensors(folder.path / "state", adamw.state());
  adamw.step(gradients_of({{w, gradient}}));

  for (const bool weights_first : {false, true}) {
    const Tensor again = zeros({37}, bf16).set_wants_grad();
    AdamW resumed({{"w", again}});
    if (weights_first) load_state({{"w", again}}, folder.path / "weights");
    load_state(resumed.state(), folder.path / "state");
    if (!weights_first) load_state({{"w", again}}, folder.path / "weights");
    resumed.step(gradients_of({{again, gradient}}));
    CHECK(identical(again, w));
    for (const auto& [name, tensor] : resumed.state()) CHECK(identical(tensor, adamw.state().at(name)));
  }
}

DEVICE_TEST_CASE("an optimizer of bf16 weights can be made while a tape is recording") {
  const Tensor w = ones({3}, {DType::bf16, device}).set_wants_grad();
  Tape tape;
  Sgd optimizer({{"w", w}}, {.lr = 0.25});
  optimizer.step(tape.backward({{square(w), ones({3}, w.options())}}));
  CHECK(w.to_vector() == std::vector{0.5, 0.5, 0.5});
}

TEST_CASE("schedules warm up and decay") {
  Schedule schedule{.peak = 2, .warmup = 4, .steps = 10, .floor = 0.5};
  CHECK(schedule(1) == 0.5);
  CHECK(schedule(4) == 2);
  CHECK(schedule(6) == doctest::Approx(1.75));
  CHECK(schedule(10) == 1);
  CHECK(schedule(99) == 1);
  schedule.decay = Decay::linear;
  CHECK(schedule(6) == doctest::Approx(5.0 / 3));
  schedule.decay = Decay::constant;
  CHECK(schedule(10) == 2);
  CHECK_ERROR(schedule(0), "from 1");
}

DEVICE_TEST_CASE("a step before backward is an error that names the reader and the writer") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Tensor w = ones({3}, {dtype, device}).set_wants_grad(), slope = ones({3}, {DType::fp32, device});
    const auto overwrites = [&](Optimizer&& optimizer, const char* name) {
      const Location reader{{}, "model.cpp", 41}, writer{{}, "train.cpp", 88};
      Tape tape;
      const Tensor y = square(w, reader);
      optimizer.step(gradients_of({{w, slope}}), writer);
      CHECK_ERROR(tape.backward({{y, slope}}), text("square (model.cpp:41) saved x, but ", name, " (train.cpp:88)"));
    };
    overwrites(AdamW({{"w", w}}, {.lr = 0.1}), "adamw");
    overwrites(Sgd({{"w", w}}, {.lr = 0.1}), "sgd");
  }
}
