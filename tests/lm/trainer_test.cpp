#include <pullback/lm/evaluate.h>
#include <pullback/lm/presets.h>
#include <pullback/lm/pretraining.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/trainer.h>

#include <cmath>
#include <numeric>

#include "lm/small_model.h"
#include "testing.h"

using namespace pb;
using namespace pb::lm;
using testing::small_byte_model;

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

DEVICE_TEST_CASE("a step that runs out of memory can be taken again") {
  const auto data = prose(2000, 100);
  Trainer trainer(small_byte_model({DType::fp32, device}), data, {.schedule = {.steps = 2}});
  set_memory_limit(device, memory_stats(device).live + 200'000);
  CHECK_THROWS_AS(trainer.step(), OutOfMemory);
  set_memory_limit(device, 0);
  Trainer untroubled(small_byte_model({DType::fp32, device}), data, {.schedule = {.steps = 2}});
  CHECK(losses_to_the_end(trainer) == losses_to_the_end(untroubled));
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
  CHECK_ERROR(load_with("pullback_checkpoint", "2"), checkpoint_name, "format 2");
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
