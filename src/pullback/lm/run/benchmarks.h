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
Description gemma3_1b();
Description qwen3_5_4b();

/// A random, frozen decoder with an adapter as it might be after some training: B is not zero, so every matrix of the
/// adapter has a gradient. Every projection is adapted, whatever `lora.targets` says.
Decoder random_adapted_decoder(const Description& description, Quant quant, TensorOptions options,
                               LoraConfig lora = {});

/// The steps that `train` and `finetune` run, batching and logging included, on random tokens.
std::vector<Benchmark> step_benchmarks();

}  // namespace pb::lm
