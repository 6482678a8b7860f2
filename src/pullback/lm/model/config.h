// The sizes of a decoder.
#pragma once

#include <pullback/lm/model/yarn.h>

#include <algorithm>
#include <optional>
#include <vector>

namespace pb {
struct TttLayerOptions;
}

namespace pb::lm {

/// Llama 3's rotary frequencies. A pair that turns fewer than `low_turns` times in `original_context` tokens is slowed
/// by `factor`, one that turns more than `high_turns` times is left alone, and those between are blended.
struct RopeScaling {
  double factor = 1, low_turns = 1, high_turns = 4;
  Index original_context = 8192;
};

/// The sizes of the `mla` layers, which take their numbers of heads from the decoder.
struct MlaConfig {
  Index query_rank = 0;  ///< 0 for queries straight from the residual stream.
  Index kv_rank = 0;
  /// A head's query and key have `nope_size` channels of their own, and then `rope_size` whose key all heads share.
  Index nope_size = 0, rope_size = 0;
  Index value_size = 0;
  bool rotary = true;  ///< If not, the shared channels are not rotated, and the layer is told no positions.
  std::optional<Yarn> yarn{};
};

/// The sizes of the `kda` layers.
struct KdaConfig {
  Index heads = 0;        ///< Of queries and keys.
  Index value_heads = 0;  ///< A multiple of `heads`. Each has a state of `key_size` x `value_size`.
  Index key_size = 0, value_size = 0;
  std::optional<double> lower_bound{};  ///< Of the log decay, which chooses the gate's other form: see `kda_gate`.
};

/// The settings of the `nsa` layers, which take their heads from the decoder. See `nsa` and `nsa_select`.
struct NsaConfig {
  Index block_size = 64;
  Index top_k = 16;                         ///< The blocks that a query selects,
  Index init_blocks = 1, local_blocks = 2;  ///< always including this many of the first, and of its latest.
  Index window = 512;

  bool operator==(const NsaConfig&) const = default;
};

/// The settings of the `ttt` layers, which take their heads from the decoder. See `TttLayerOptions`.
struct TttConfig {
  Index chunk_size = 64, muon_steps = 0, inter_multi = 1;
  double base_lr = 0.01;
  bool gate = false;

  bool operator==(const TttConfig&) const = default;
};

struct DecoderConfig {
  static constexpr Index max_size = 1 << 24;  ///< Of any one size, so that no product of them overflows.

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
  double attention_dropout = 0;    ///< Attention has none, so a decoder that asks for some refuses to train.
  bool qk_norm = false;            ///< Each head's query and key are RMS-normalised before they are rotated.
  std::optional<MlaConfig> mla{};  ///< See `mla_config`.
  std::optional<KdaConfig> kda{};  ///< See `kda_config`.
  std::optional<NsaConfig> nsa{};  ///< See `nsa_config`.
  std::optional<TttConfig> ttt{};  ///< See `ttt_config`.

  bool has_layer(std::string_view mixer) const { return std::ranges::find(layers, mixer) != layers.end(); }
  /// Whether every layer can keep packed sequences apart.
  bool takes_packing() const { return !has_layer("nsa") && !has_layer("ttt"); }
};

/// `config.mla`, or else sizes that follow from the decoder's. Heads of 64 channels become 32 + 32 and 64, and those of
/// 128 or more become DeepSeek's 128 + 64 and 128: the GPU has fast attention kernels for both.
MlaConfig mla_config(const DecoderConfig& config);
/// `config.kda`, or else the decoder's `heads` and `head_size` for both keys and values.
KdaConfig kda_config(const DecoderConfig& config);
/// `config.nsa`, or else `NsaConfig`'s defaults. Below a `context` of 4096 those shrink, so that the selection and the
/// window each cover about a quarter of it.
NsaConfig nsa_config(const DecoderConfig& config);
/// `config.ttt`, or else `TttConfig`'s defaults with a `chunk_size` that cuts the `context` into 4 to 31 chunks.
TttConfig ttt_config(const DecoderConfig& config);
/// The same, with the decoder's `head_size`, for a causal layer that takes no context.
TttLayerOptions ttt_layer_options(const DecoderConfig& config);

/// Sizes that make no model are an `InputError`.
void check(const DecoderConfig& config);

class JsonFields;

/// From a config.json of transformers, in the spelling of version 4 or 5. A model that the decoder would not run
/// exactly is an `InputError` that names the setting.
DecoderConfig from_transformers(const JsonFields& config);

}  // namespace pb::lm
