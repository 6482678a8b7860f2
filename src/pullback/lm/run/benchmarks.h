// Benchmarks of whole training steps.
#pragma once

#include <pullback/check/timing.h>
#include <pullback/lm/adapter.h>
#include <pullback/lm/model.h>

namespace pb::lm {

/// The sizes of published models.
DecoderConfig qwen2_1_5b();
DecoderConfig qwen2_5_7b();
DecoderConfig smollm2_135m();

/// A random, frozen decoder with an adapter as it might be after some training: B is not zero, so every matrix of the
/// adapter has a gradient.
Decoder random_adapted_decoder(const DecoderConfig& config, Quant quant, TensorOptions options,
                               const LoraConfig& lora = {});

/// The steps that `train` and `finetune` run, batching and logging included, on random tokens.
std::vector<Benchmark> step_benchmarks();

}  // namespace pb::lm
