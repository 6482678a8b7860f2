// The sizes of a decoder.
#pragma once

#include <pullback/core/dtype.h>

#include <optional>
#include <vector>

namespace pb::lm {

/// Llama 3's rotary frequencies. A pair that turns fewer than `low_turns` times in `original_context` tokens is slowed
/// by `factor`, one that turns more than `high_turns` times is left alone, and those between are blended.
struct RopeScaling {
  double factor = 1, low_turns = 1, high_turns = 4;
  Index original_context = 8192;
};

struct DecoderConfig {
  Index vocabulary = 0;
  Index width = 0;
  Index ffn = 0;  ///< The inner width of each layer's MLP.
  Index heads = 0, kv_heads = 0, head_size = 0;
  std::vector<std::string> layers;  ///< Each layer's token mixer: see `mixer_names`.
  /// The length of the training rows. Attention looks back no further, so longer texts meet only distances that the
  /// model knows. 0 for no limit.
  Index context = 0;
  bool tied = true;  ///< The output head is the embedding.
  double norm_eps = 1e-6;
  double rope_theta = 10000;
  std::optional<RopeScaling> rope_scaling{};
  bool qkv_bias = false, output_bias = false;  ///< Of attention's projections.
  bool mlp_bias = false;
  bool qk_norm = false;  ///< Each head's query and key are RMS-normalised before they are rotated.
};

/// Sizes that make no model are an `InputError`.
void check(const DecoderConfig& config);

class JsonFields;

/// From a config.json of transformers, in the spelling of version 4 or 5. A model that the decoder would not run
/// exactly is an `InputError` that names the setting.
DecoderConfig from_transformers(const JsonFields& config);

}  // namespace pb::lm
