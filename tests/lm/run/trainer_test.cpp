#include <pullback/autograd/observer.h>
#include <pullback/core/capture.h>
#include <pullback/lm/adapter.h>
#include <pullback/lm/evaluate.h>
#include <pullback/lm/model/presets.h>
#include <pullback/lm/pretraining.h>
#include <pullback/lm/run/benchmarks.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/trainer.h>

#include <cmath>
#include <numeric>

#include "lm/small_model.h"
#include "lm/varied_examples.h"
#include "nondeterministic.h"
#include "testing.h"

using namespace pb;
using namespace pb::lm;
using testing::small_byte_model;
using testing::VariedExamples;

namespace {

/// The start of the licence, which is English prose.
std::shared_ptr<const Dataset> prose(Index tokens, Index length) {
  std::vector<Token> stream = tokenize(read_corpus("LICENSE").documents, ByteTokenizer());
  stream.resize(tokens + 1);
  return std::make_shared<TextDataset>(stream, length);
}

std::vector<double> losses_to_the_end(Trainer& trainer) {
  while (!trainer.finished()) trainer.step();
  std::vector<double> losses;
  for (const StepRecord& record : trainer.log()) losses.push_back(record.loss);
  return losses;
}

std::vector<double> tiny_losses(TensorOptions options, Index steps) {
  DecoderConfig config = preset("tiny").model;
  config.vocabulary = 264;
  seed(0);
  Trainer trainer({{config, options}, std::make_shared<ByteTokenizer>()}, prose(10'240, 128),
                  {.schedule = {.peak = 1e-3, .warmup = 20, .steps = steps}});
  return losses_to_the_end(trainer);
}

/// Whether a trainer on the GPU uses graphs when it is asked to.
bool graphs_are_on() { return pb::detail::caches_gpu_memory() && !debug_mode(); }

}  // namespace

DEVICE_TEST_CASE("training repeats bit for bit, and resumes so") {
  const testing::TempDir folder;
  const auto data = prose(500, 16);
  const TrainOptions options{
      .schedule = {.peak = 1e-2, .warmup = 2, .steps = 9}, .batch = 5, .accumulate = 2, .seed = 4};
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Model whole = small_byte_model({dtype, device});
    Trainer straight(whole, data, options), first(small_byte_model({dtype, device}), data, options);
    for (int step = 0; step < 5; ++step) first.step();
    first.save(folder.path / checkpoint_name);

    const Model blank{{whole.decoder.config(), {dtype, device}}, whole.tokenizer};
    Trainer second(blank, data, options);
    second.resume(Checkpoint(folder.path));
    CHECK(second.steps_taken() == 5);
    const std::vector<double> expected = losses_to_the_end(straight);
    CHECK(expected.size() == 9);
    CHECK(losses_to_the_end(first) == expected);
    CHECK(losses_to_the_end(second) == expected);
    for (const auto& [name, weight] : whole.decoder.parameters()) {
      CHECK(testing::identical(blank.decoder.parameters().at(name), weight));
    }
  }
}

TEST_CASE("a run on the default text resumes after that has changed") {
  const testing::TempDir folder;
  const std::string original = read_file("LICENSE"), changed = "A new first line\n" + original;
  const RunSettings settings{.layers = "attention", .steps = 4, .batch = 2, .seq_len = 16, .device = Device::cpu};
  const auto last_loss = [&](const RunOptions& options, Index steps) {
    PretrainingRun run(settings, options);
    run.train([&] { return run.trainer().steps_taken() == steps; });
    return run.trainer().log().back().loss;
  };
  const double expected = last_loss({.out = folder.path / "whole", .default_text = original}, 4);
  last_loss({.out = folder.path / "run", .default_text = original}, 2);
  const RunOptions resume{.out = folder.path / "run", .resume = true, .default_text = changed};
  last_loss(resume, 3);
  CHECK(last_loss(resume, 4) == expected);
  write_file(folder.path / "run/pullback-text.txt", changed);
  CHECK_ERROR(last_loss(resume, 4), "pullback-text.txt differs");
}

DEVICE_TEST_CASE("splitting a step into micro-batches changes no loss") {
  const auto losses = [&](Index batch, Index accumulate) {
    Trainer trainer(small_byte_model({DType::fp32, device}), prose(100, 16),
                    {.schedule = {.steps = 4}, .batch = batch, .accumulate = accumulate});
    return tensor(losses_to_the_end(trainer), {4});
  };
  CHECK(testing::relative_error(losses(2, 3), losses(6, 1)) < 1e-5);
}

DEVICE_TEST_CASE("a model that has diverged neither trains nor replaces its checkpoint") {
  const testing::TempDir folder;
  const std::filesystem::path file = folder.path / checkpoint_name;
  const Model model = small_byte_model({DType::fp32, device});
  Trainer trainer(model, prose(100, 16), {.schedule = {.steps = 9}});
  trainer.step();
  trainer.save(file);
  const std::string good = read_file(file);
  fill(model.decoder.parameters().at("model.norm.weight"), NAN);
  CHECK_ERROR(trainer.save(file), "diverged", "after step 1");
  CHECK_ERROR(losses_to_the_end(trainer), "diverged", "at step 2");
  CHECK(read_file(file) == good);
}

TEST_CASE("a short run whose every update is skipped has diverged") {
  struct Spoiler : Observer {
    void gradient_ready(const Tensor& /*leaf*/, const Tensor& gradient) override { fill(gradient, INFINITY); }
  } spoiler;
  const ObserverScope scope(spoiler);
  Trainer trainer(small_byte_model({}), prose(100, 16), {.schedule = {.steps = 3}});
  CHECK_ERROR(losses_to_the_end(trainer), "not been finite since step 1");
}

DEVICE_TEST_CASE("a step that runs out of memory can be taken again") {
  const auto data = prose(2000, 100);
  Trainer trainer(small_byte_model({DType::fp32, device}), data, {.schedule = {.steps = 2}});
  set_memory_limit(device, memory_stats(device).live + 200'000);
  CHECK_THROWS_AS(trainer.step(), OutOfMemory);
  set_memory_limit(device, 0);
  Trainer untroubled(small_byte_model({DType::fp32, device}), data, {.schedule = {.steps = 2}});
  CHECK(losses_to_the_end(trainer) == losses_to_the_end(untroubled));
}

DEVICE_TEST_CASE("a run whose largest batch does not fit fails at its first step") {
  std::vector<Index> targets(30, 8);
  targets[17] = 4000;
  const auto data = std::make_shared<VariedExamples>(targets);
  const TrainOptions options{.schedule = {.steps = 30}, .batch = 1};
  REQUIRE(lm::detail::Loader(data, {}).at(0)[0].trained == 8);
  Trainer trainer(small_byte_model({DType::fp32, device}), data, options);
  set_memory_limit(device, memory_stats(device).live + 500'000);
  CHECK_THROWS_AS(trainer.step(), OutOfMemory);
  set_memory_limit(device, 0);
  CHECK(trainer.steps_taken() == 0);
  reset_peak_memory(device);
  trainer.step();
  const Index first_peak = memory_stats(device).peak;
  losses_to_the_end(trainer);
  CHECK(memory_stats(device).peak < first_peak + 100'000);
}

DEVICE_TEST_CASE("memory stays flat over steps of varying length, with each loss kept, and evaluations") {
  const auto data = std::make_shared<VariedExamples>(40, 48);
  const Model model = small_byte_model({DType::fp32, device});
  const Index steps = device == Device::cuda ? 2000 : 200;
  Trainer trainer(model, data, {.schedule = {.steps = steps + 1}, .batch = 4, .pack = true});
  const Batch batch = make_batch(std::vector{data->at(0)}, device);
  std::vector<Tensor> kept;
  MemoryStats early;
  reset_peak_memory(device);
  for (Index step = 1; step <= steps; ++step) {
    trainer.step();
    {
      Tape tape;
      kept.push_back(model.decoder.loss(batch.ids, batch.targets));
      if (step % 2 == 0) tape.backward(kept.back());
    }
    if (step % 50 == 0) trainer.between_steps([&] { evaluate(model.decoder, *data, 4); });
    if (step == steps / 4) early = memory_stats(device);
  }
  const Index allowed = steps * kept[0].bytes() + 8192;  // and the inputs of a rare shape
  CHECK(memory_stats(device).live <= early.live + allowed);
  CHECK(memory_stats(device).peak <= early.peak + allowed);
}

DEVICE_TEST_CASE("a run on the GPU says once that it spends its time in a general kernel, and trains as ever") {
  const auto data = prose(4096, device == Device::cuda ? 2048 : 64);
  for (const Index accumulate : {1, 2}) {
    std::vector<std::string> warnings;
    TrainOptions options{.schedule = {.steps = 4}, .batch = 1, .accumulate = accumulate};
    Trainer unwatched(small_byte_model({DType::fp32, device}), data, options);
    options.on_warning = [&](const std::string& warning) { warnings.push_back(warning); };
    Trainer watched(small_byte_model({DType::fp32, device}), data, options);
    CHECK(losses_to_the_end(watched) == losses_to_the_end(unwatched));
    REQUIRE(warnings.size() == (device == Device::cuda ? 1 : 0));
    for (const std::string& warning : warnings) CHECK(warning.starts_with("attention (fp32, B=1 Tq=2048 "));
  }
}

GPU_TEST_CASE("a trainer's graphs equal its eager steps, resumed too") {
  const auto data = std::make_shared<VariedExamples>(23, 70);
  const auto adapted = [](DType dtype) {
    const Model model = small_byte_model({dtype, Device::cuda});
    add_lora(model.decoder, {.rank = 4, .dropout = 0.25});
    model.decoder.set_training();
    return model;
  };
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    for (int variant = 0; variant < 8; ++variant) {
      INFO(dtype, ", variant ", variant);
      TrainOptions options{.schedule = {.peak = 1e-2, .warmup = 3, .steps = 24},
                           .batch = 3,
                           .accumulate = (variant & 1) != 0 ? 3 : 1,
                           .recompute = (variant & 2) != 0,
                           .pack = (variant & 4) != 0};
      Trainer captured(adapted(dtype), data, options);
      for (int step = 0; step < 23; ++step) captured.step();
      CHECK((captured.graph_count() > 1) == graphs_are_on());
      options.graph = false;
      Trainer eager(adapted(dtype), data, options);
      CHECK(losses_to_the_end(captured) == losses_to_the_end(eager));
      const NamedTensors expected = eager.weights();
      for (const auto& [name, weight] : captured.weights()) CHECK(testing::identical(weight, expected.at(name)));
    }

    for (const bool drops : {false, true}) {
      const testing::TempDir folder;
      const auto model = [&] { return drops ? adapted(dtype) : small_byte_model({dtype, Device::cuda}); };
      TrainOptions options{.schedule = {.peak = 1e-2, .steps = 24}, .batch = 3, .pack = true};
      Trainer captured(model(), data, options);
      options.graph = false;
      Trainer eager(model(), data, options);
      for (int step = 0; step < 9; ++step) captured.step();
      captured.save(folder.path / checkpoint_name);
      for (int step = 0; step < 9; ++step) captured.step();
      captured.resume(Checkpoint(folder.path));
      CHECK(losses_to_the_end(captured) == losses_to_the_end(eager));
    }
  }
}

GPU_TEST_CASE("graphs of every mixer equal eager steps, on packed examples too") {
  const auto packed = std::make_shared<VariedExamples>(std::vector<Index>{101, 102, 103, 104, 105, 106, 107, 108});
  const auto losses = [&](bool pack, bool graph) {
    DecoderConfig config = preset("tiny").model;
    config.vocabulary = 264;
    config.layers = mixer_names();
    seed(0);
    Trainer trainer({{config, {DType::bf16, Device::cuda}}, std::make_shared<ByteTokenizer>()},
                    pack ? std::shared_ptr<const Dataset>(packed) : prose(2048, 128),
                    {.schedule = {.steps = 5}, .batch = 2, .pack = pack, .graph = graph});
    return losses_to_the_end(trainer);
  };
  for (const bool pack : {false, true}) CHECK(losses(pack, true) == losses(pack, false));
}

GPU_TEST_CASE("a trainer steps eagerly for an observer, and captures again after tables have grown") {
  struct Counter : Observer {
    void before(const OpEvent& /*event*/) override { ++ops; }
    int ops = 0;
  };
  const auto run = [](bool graph) {
    const Model model = small_byte_model({DType::fp32, Device::cuda});
    Trainer trainer(model, prose(640, 16), {.schedule = {.steps = 9}, .batch = 4, .graph = graph});
    for (int step = 0; step < 3; ++step) trainer.step();
    Counter counter;
    {
      const ObserverScope scope(counter);
      trainer.step();
    }
    CHECK(counter.ops > 0);
    const auto longer = prose(600, 300);
    trainer.between_steps([&] { evaluate(model.decoder, *longer, 2); });
    std::vector<double> losses = losses_to_the_end(trainer);
    losses.push_back(evaluate(model.decoder, *longer, 2).loss);
    return losses;
  };
  CHECK(run(true) == run(false));
}

GPU_TEST_CASE("graphs make way for work that needs their memory, and come back") {
  const auto run = [](bool graph) {
    Trainer trainer(small_byte_model({DType::fp32, Device::cuda}), prose(640, 16),
                    {.schedule = {.steps = 9}, .batch = 4, .graph = graph});
    for (int step = 0; step < 3; ++step) trainer.step();
    set_memory_limit(Device::cuda, memory_stats(Device::cuda).live + (Index{1024} << 20));
    for (const Index mib : {600, 700}) {
      CHECK_NOTHROW(trainer.between_steps([&] { empty({mib << 20}, {DType::uint8, Device::cuda}); }));
    }
    set_memory_limit(Device::cuda, 0);
    CHECK(trainer.graph_count() == 0);
    for (int step = 0; step < 3; ++step) trainer.step();
    CHECK((trainer.graph_count() == 1) == (graph && graphs_are_on()));
    return losses_to_the_end(trainer);
  };
  CHECK(run(true) == run(false));
}

LARGE_TEST_CASE("qlora_7b trains within 10.5 GiB, with a CUDA context of up to 1 GiB") {
  const testing::Nondeterministic as_timed;
  struct Cap : Pinned {
    Cap() { set_memory_limit(Device::cuda, Index{9728} << 20); }
    ~Cap() { set_memory_limit(Device::cuda, 0); }
  } const cap;
  const Decoder decoder = random_adapted_decoder(describe(qwen2_5_7b()), Quant::nf4, {DType::bf16, Device::cuda});
  Trainer trainer({decoder, std::make_shared<ByteTokenizer>()},
                  std::make_shared<VariedExamples>(std::vector<Index>{2048}),
                  {.schedule = {2e-4, 0, 6}, .batch = 1, .recompute = true});
  reset_peak_memory(Device::cuda);
  for (int step = 0; step < 5; ++step) trainer.step();
  CHECK((trainer.graph_count() == 1) == graphs_are_on());
  const std::vector<double> losses = losses_to_the_end(trainer);
  CHECK(losses.back() < losses.front());
  MESSAGE("peak ", memory_stats(Device::cuda).peak >> 20, " MiB");
}

DEVICE_TEST_CASE("a checkpoint gives back its model, and a wrong one is refused") {
  const testing::TempDir folder;
  const std::filesystem::path file = folder.path / checkpoint_name;
  const TensorOptions options{DType::fp32, device};
  const auto data = prose(1100, 600);
  const Model model = small_byte_model(options);
  CHECK_ERROR(Checkpoint(folder.path), "holds no checkpoint.safetensors");
  save_checkpoint(file, model);
  const Evaluation fused = evaluate(model.decoder, *data, 2);
  CHECK(fused.tokens == 1100);
  std::size_t count = 0;
  const Evaluation each = evaluate(load_model({folder.path}, options).decoder, *data, 2,
                                   [&](const Example&, const std::vector<double>& losses) { count += losses.size(); });
  CHECK(count == 1100);
  CHECK(each.loss == doctest::Approx(fused.loss).epsilon(1e-5));

  const Metadata metadata = Safetensors(file).metadata();
  const auto load_with = [&](const char* key, const char* value) {
    Metadata changed = metadata;
    changed[key] = value;
    save_safetensors(file, model.decoder.parameters(), changed);
    load_model({file}, options);
  };
  CHECK_ERROR(load_with("pullback_checkpoint", "3"), checkpoint_name, "format 3");
  CHECK_ERROR(load_with("config", "{}"), checkpoint_name, "config");
  CHECK_ERROR(load_with("tokenizer", "words"), checkpoint_name, "words");
  model.decoder.save(file);
  CHECK_ERROR(Checkpoint(file), "not a pullback checkpoint");
}

GPU_TEST_CASE("training on the GPU in fp32 follows the CPU in fp64") {
  const std::vector<double> got = tiny_losses({DType::fp32, Device::cuda}, 20);
  const std::vector<double> expected = tiny_losses({DType::fp64, Device::cpu}, 20);
  REQUIRE(got.size() == 20);
  for (std::size_t i = 0; i < got.size(); ++i) CHECK(std::abs(got[i] - expected[i]) < 1e-4);
}

GPU_TEST_CASE("training in bf16 follows fp32, and repeats on the tensor cores") {
  const auto last_ten = [](const std::vector<double>& all) { return std::accumulate(all.end() - 10, all.end(), 0.0); };
  const std::vector<double> narrow = tiny_losses({DType::bf16, Device::cuda}, 50);
  CHECK(std::abs(last_ten(narrow) / last_ten(tiny_losses({DType::fp32, Device::cuda}, 50)) - 1) < 0.01);
  CHECK(narrow == tiny_losses({DType::bf16, Device::cuda}, 50));
}
