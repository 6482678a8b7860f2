#include <pullback/lm/presets.h>
#include <pullback/lm/trainer.h>

#include "lm_commands.h"

namespace pb::cli {
namespace {

/// The step that `train` runs, batching and logging included, on random tokens.
Workload training_step(const lm::Preset& preset, TensorOptions options) {
  constexpr Index steps_per_epoch = 64;
  const lm::DecoderConfig& config = preset.model;
  const Index tokens = preset.batch * config.context;
  std::vector<lm::Token> stream(steps_per_epoch * tokens + 1);
  for (std::size_t i = 0; i < stream.size(); ++i) {
    stream[i] = static_cast<lm::Token>(philox(generator().seed, 0, i).word[0] % config.vocabulary);
  }
  const lm::Model model{{config, options}, std::make_shared<lm::ByteTokenizer>()};
  const auto trainer = std::make_shared<lm::Trainer>(
      model, std::make_shared<lm::TextDataset>(std::move(stream), config.context),
      lm::TrainOptions{.schedule = {preset.lr, preset.warmup, preset.steps}, .batch = preset.batch});

  // For each token: 6 FLOP a weight, and 7 products of causal attention over half the context on average.
  const Index attention = 7 * std::ssize(config.layers) * config.heads * config.head_size * config.context;
  const auto flop = static_cast<double>(tokens * (6 * model.decoder.parameter_count() + attention));
  return {.run = [trainer] { trainer->step(); }, .work = {.flop = flop}};
}

}  // namespace

std::vector<Benchmark> model_benchmarks() {
  const auto llama = [](TensorOptions options) { return training_step(lm::preset("llama-124m"), options); };
  return {{.name = "llama_124m", .phase = "step", .make = llama, .device = Device::cuda}};
}

}  // namespace pb::cli
