// What a decoder is made of: a list of layers, each with a token mixer, a feed-forward part and their norms.
#pragma once

#include <pullback/core/dtype.h>
#include <pullback/ops/glu_activation.h>

#include <cfloat>
#include <compare>
#include <optional>
#include <variant>
#include <vector>

namespace pb::lm {

// Each struct here lists its settings once, in `settings(f)`, as calls of `f(key, member, range, help)`. That list
// gives the JSON in a checkpoint, the check of each value and, for a mixer's setting with a `help`, the flag of
// `train`. A setting that a file lacks keeps its default, so a new one must default to what earlier models did.

/// The values that a setting may take. By default those of a size.
struct Range {
  static constexpr Index max_size = 1 << 24;  ///< So that no product of sizes overflows.

  double least = 1, most = max_size;
  bool is_open = false;  ///< The ends are left out.

  /// A value outside is an `InputError` that opens with `name`.
  void check(std::string_view name, double value) const;
};

namespace range {
inline constexpr Range positive{0, DBL_MAX, true}, length{0, INT32_MAX}, head_size{1, 256}, attention_head_size{1, 512};
}

/// Llama 3's rotary frequencies. A pair that turns fewer than `low_turns` times in `original_context` tokens is slowed
/// by `factor`, one that turns more than `high_turns` times is left alone, and those between are blended.
struct RopeScaling {
  double factor = 1, low_turns = 1, high_turns = 4;
  Index original_context = 8192;

  void settings(const auto& f) {
    f("factor", factor, range::positive);
    f("low_turns", low_turns, Range{0});
    f("high_turns", high_turns, range::positive);
    f("original_context", original_context);
  }
  friend auto operator<=>(const RopeScaling&, const RopeScaling&) = default;
};

/// Peng et al., "YaRN", as in transformers. Pairs that turn more than `beta_fast` times in `original_context` tokens
/// are left alone, those that turn fewer than `beta_slow` times are slowed by `factor`, and those between are blended.
struct Yarn {
  double factor = 1;
  Index original_context = 4096;
  double beta_fast = 32, beta_slow = 1;
  double mscale = 1, mscale_all_dim = 1;
  std::optional<double> gain{};  ///< In place of the `table_gain` that follows from those.
  bool truncate = true;          ///< The blend starts and ends at whole pairs.

  /// What cos and sin are multiplied by.
  double table_gain() const;
  /// What `mla` multiplies the scale of its scores by.
  double score_gain() const;

  void settings(const auto& f) {
    f("factor", factor, Range{1, INT32_MAX});
    f("original_context", original_context, Range{1, INT32_MAX});
    f("beta_fast", beta_fast, range::positive);
    f("beta_slow", beta_slow, range::positive);
    f("mscale", mscale, Range{0});
    f("mscale_all_dim", mscale_all_dim, Range{0});
    f("gain", gain, range::positive);
    f("truncate", truncate);
  }
  friend auto operator<=>(const Yarn&, const Yarn&) = default;
};

/// Ding et al., "LongRoPE", as in Phi-3. Pair i is slowed by `long_factors[i]` if the longest sequence of a call has
/// more than `original_context` tokens, and otherwise by `short_factors[i]`.
struct LongRope {
  std::vector<double> short_factors, long_factors;
  Index original_context = 4096;
  double gain = 1;  ///< What cos and sin are multiplied by.

  void settings(const auto& f) {
    f("short_factors", short_factors, range::positive);
    f("long_factors", long_factors, range::positive);
    f("original_context", original_context, Range{1, INT32_MAX});
    f("gain", gain, range::positive);
  }
  friend auto operator<=>(const LongRope&, const LongRope&) = default;
};

/// Rotary positions: pair i of R channels has the frequency theta^(-2i/R), unless it is rescaled.
struct Rope {
  double theta = 10000;
  std::optional<RopeScaling> scaling{};
  std::optional<Yarn> yarn{};
  std::optional<LongRope> long_rope{};
  double linear_factor = 1;  ///< Slows every pair.
  /// Partial RoPE: R, if it is less than a head. The other channels are left as they are.
  std::optional<Index> channels{};
  /// Proportional RoPE: the pairs from this one on have the frequency 0.
  std::optional<Index> turning_pairs{};

  void settings(const auto& f) {
    f("theta", theta, range::positive);
    f("scaling", scaling);
    f("yarn", yarn);
    f("long_rope", long_rope);
    f("linear_factor", linear_factor, range::positive);
    f("channels", channels);
    f("turning_pairs", turning_pairs, Range{0});
  }
  friend auto operator<=>(const Rope&, const Rope&) = default;
};

inline constexpr const char* kv_heads_help = "KV heads, each shared by a group of query heads (default: as many)";

struct AttentionConfig {
  using Module = class AttentionMixer;
  static constexpr const char* kind = "attention";

  Index heads = 0, kv_heads = 0, head_size = 0;
  Index window = 0;            ///< A query sees this many tokens, its own among them, or all if it is 0.
  std::optional<Rope> rope{};  ///< Without it, the layer is told no positions (NoPE).
  bool qkv_bias = false, output_bias = false;
  bool qk_norm = false;           ///< Each head's query and key are RMS-normalised before they are rotated.
  double dropout = 0;             ///< Of the attention weights, in training.
  std::optional<double> scale{};  ///< Of the scores; by default head_size^-1/2.
  bool fused_qkv = false;         ///< One `qkv_proj` has the rows of `q_proj`, `k_proj` and `v_proj`.
  /// `q_proj` gives each head a gate after its query, whose sigmoid multiplies the head's output.
  bool output_gate = false;
  bool value_norm = false;      ///< Each head's value is RMS-normalised, with no weight.
  bool keys_as_values = false;  ///< There is no `v_proj`: the values are the result of `k_proj`.
  /// The earlier layer whose finished keys and values this one uses. It then has none of its own, and no KV cache.
  std::optional<Index> kv_source{};

  Index rotary_size() const { return rope ? rope->channels.value_or(head_size) : head_size; }

  void settings(const auto& f) {
    f("heads", heads);
    f("kv_heads", kv_heads, Range{}, kv_heads_help);
    f("head_size", head_size, range::attention_head_size);
    f("window", window, range::length);
    f("rope", rope);
    f("qkv_bias", qkv_bias);
    f("output_bias", output_bias);
    f("qk_norm", qk_norm);
    f("dropout", dropout, Range{0, 1});
    f("scale", scale, range::positive);
    f("fused_qkv", fused_qkv);
    f("output_gate", output_gate);
    f("value_norm", value_norm);
    f("keys_as_values", keys_as_values);
    f("kv_source", kv_source, Range{0});
  }
};

struct MlaConfig {
  using Module = class MlaMixer;
  static constexpr const char* kind = "mla";

  Index query_rank = 0;  ///< 0 for queries straight from the residual stream.
  Index kv_rank = 0;
  /// A head's query and key have `nope_size` channels of their own, and then `rope_size` whose key all heads share.
  Index nope_size = 0, rope_size = 0;
  Index value_size = 0;
  bool rotary = true;  ///< If not, the shared channels are not rotated, and the layer is told no positions.
  std::optional<Yarn> yarn{};
  Index heads = 0, kv_heads = 0, window = 0;  ///< As for `attention`.
  double rope_theta = 10000;

  Rope rope() const { return {.theta = rope_theta, .yarn = yarn}; }

  void settings(const auto& f) {
    f("heads", heads);
    f("kv_heads", kv_heads, Range{}, kv_heads_help);
    f("query_rank", query_rank, Range{0}, "the width that queries pass through (default: none)");
    f("kv_rank", kv_rank);
    f("nope_size", nope_size, Range{0});
    f("rope_size", rope_size);
    f("value_size", value_size, range::head_size);
    f("window", window, range::length);
    f("rotary", rotary);
    f("rope_theta", rope_theta, range::positive);
    f("yarn", yarn, Range{}, "the factor by which YaRN stretches positions to reach --seq-len");
  }
};

struct KdaConfig {
  using Module = class KdaMixer;
  static constexpr const char* kind = "kda";

  Index heads = 0;        ///< Of queries and keys.
  Index value_heads = 0;  ///< A multiple of `heads`. Each has a state of `key_size` x `value_size`.
  Index key_size = 0, value_size = 0;
  std::optional<double> lower_bound{};  ///< Of the log decay, which chooses the gate's other form: see `kda_gate`.

  void settings(const auto& f) {
    f("heads", heads);
    f("value_heads", value_heads, Range{}, "a multiple of the heads (default: as many)");
    f("key_size", key_size, range::head_size);
    f("value_size", value_size, range::head_size);
    f("lower_bound", lower_bound, Range{-FLT_MAX, 0, true},
      "use the gate whose log decay stays above this, such as -5");
  }
};

/// Gated DeltaNet: `kda` with one decay for each value head. The sizes are as in `KdaConfig`.
struct GdnConfig {
  using Module = class GdnMixer;
  static constexpr const char* kind = "gdn";

  Index heads = 0, value_heads = 0;
  Index key_size = 0, value_size = 0;
  Index conv_size = 4;  ///< The tokens that the short convolution sees.

  void settings(const auto& f) {
    f("heads", heads);
    f("value_heads", value_heads);
    f("key_size", key_size, range::head_size);
    f("value_size", value_size, range::head_size);
    f("conv_size", conv_size, Range{1, 8});
  }
};

/// See `nsa` and `nsa_select`.
struct NsaConfig {
  using Module = class NsaMixer;
  static constexpr const char* kind = "nsa";

  Index block_size = 64;
  Index top_k = 16;                         ///< The blocks that a query selects,
  Index init_blocks = 1, local_blocks = 2;  ///< always including this many of the first, and of its latest.
  Index window = 512;
  Index heads = 0, kv_heads = 0, head_size = 0;

  void settings(const auto& f) {
    f("heads", heads);
    f("kv_heads", kv_heads, Range{}, kv_heads_help);
    f("head_size", head_size, range::head_size);
    f("block_size", block_size, Range{}, "tokens in a block (default: 16 to 64, by --seq-len)");
    f("top_k", top_k, Range{}, "blocks that a query selects (default: 4 to 16, by --seq-len)");
    f("init_blocks", init_blocks, Range{0}, "first blocks that are always selected (default: 1)");
    f("local_blocks", local_blocks, Range{0}, "latest blocks that are always selected (default: 2)");
    f("window", window, Range{}, "tokens in the window (default: 16 to 512, by --seq-len)");
  }
  bool operator==(const NsaConfig&) const = default;
};

/// See `TttLayerOptions`.
struct TttConfig {
  using Module = class TttMixer;
  static constexpr const char* kind = "ttt";

  Index chunk_size = 64, muon_steps = 0, inter_multi = 1;
  double base_lr = 0.01;
  bool gate = false;
  Index heads = 0, head_size = 0;

  void settings(const auto& f) {
    f("heads", heads);
    f("head_size", head_size, Range{1, 1 << 16});
    f("chunk_size", chunk_size, Range{1, INT32_MAX}, "tokens for each inner update (default: by --seq-len)");
    f("muon_steps", muon_steps, Range{0, 5}, "Newton-Schulz steps on each update, up to 5 (default: 0)");
    f("inter_multi", inter_multi, Range{1, 1 << 16}, "hidden units for each channel of a head (default: 1)");
    f("base_lr", base_lr, Range{0, DBL_MAX});
    f("gate", gate);
  }
  bool operator==(const TttConfig&) const = default;
};

/// down_proj(activation(gate_proj(x)) * up_proj(x))
struct MlpConfig {
  using Module = class GatedMlp;
  static constexpr const char* kind = "mlp";

  Index inner_width = 0;
  bool bias = false;
  GluActivation activation = GluActivation::silu;
  bool fused_gate_up = false;  ///< One `gate_up_proj` has the rows of `gate_proj` and `up_proj`.

  void settings(const auto& f) {
    f("inner_width", inner_width);
    f("bias", bias);
    f("activation", activation);
    f("fused_gate_up", fused_gate_up);
  }
};

/// RMSNorm.
struct NormConfig {
  double eps = 1e-6;
  bool zero_centered = false;  ///< It multiplies by 1 + weight, in at least fp32.

  void settings(const auto& f) {
    f("eps", eps, range::positive);
    f("zero_centered", zero_centered);
  }
};

/// The kinds of each part. A kind's `Module` is built from a `Site` and its settings.
using MixerConfig = std::variant<AttentionConfig, MlaConfig, KdaConfig, NsaConfig, TttConfig, GdnConfig>;
using FeedForwardConfig = std::variant<MlpConfig>;

struct LayerDescription {
  MixerConfig mixer;
  FeedForwardConfig feed_forward;
  NormConfig norms{};       ///< Those before the two parts, and by default those within them.
  bool post_norms = false;  ///< Each part's result is normalised too, before it joins the residual stream.
  bool scalar = false;      ///< Last, the residual stream is multiplied by the constant `layer_scalar`.

  AttentionConfig& attention() { return std::get<AttentionConfig>(mixer); }
  MlpConfig& mlp() { return std::get<MlpConfig>(feed_forward); }

  void settings(const auto& f) {
    f("mixer", mixer);
    f("feed_forward", feed_forward);
    f("norms", norms);
    f("post_norms", post_norms);
    f("scalar", scalar);
  }
};

/// Gemma's per-layer embeddings: each token has a vector of `width` for each layer, which gates a third, narrow part
/// of that layer.
struct PerLayerEmbeddingConfig {
  Index vocabulary = 0, width = 0;

  void settings(const auto& f) {
    f("vocabulary", vocabulary);
    f("width", width);
  }
};

struct Description {
  Index vocabulary = 0, width = 0;
  std::vector<LayerDescription> layers;
  NormConfig last_norm{};
  bool tied = true;  ///< The output head is the embedding.
  /// The length of the rows that `train` gave it, or 0 for another's model. How far a layer sees is its own `window`.
  Index context = 0;
  double embedding_scale = 1;         ///< It is rounded to the model's dtype, as in transformers.
  std::optional<double> logit_cap{};  ///< Soft-capping: the logits z become cap tanh(z / cap).
  std::optional<PerLayerEmbeddingConfig> per_layer_embedding{};

  void settings(const auto& f) {
    f("vocabulary", vocabulary);
    f("width", width);
    f("layers", layers);
    f("last_norm", last_norm);
    f("tied", tied);
    f("context", context, range::length);
    f("embedding_scale", embedding_scale, range::positive);
    f("logit_cap", logit_cap, range::positive);
    f("per_layer_embedding", per_layer_embedding);
  }
};

/// Settings that make no model are an `InputError` that names the first.
void check(const Description& description);

/// A setting of mixers that `train` takes as an option.
struct MixerFlag {
  std::string name;  ///< Such as "top-k".
  std::string help;
  Range range;
  std::variant<std::optional<Index>, std::optional<double>> value;
  std::vector<std::string> mixers{};  ///< The kinds that have it.

  /// The value, if it was given.
  std::optional<double> given() const;
  /// Sets a given value in each layer that has the setting. If none has, that is an `InputError`.
  void apply(Description& description) const;
};

/// All of them, with no values.
std::vector<MixerFlag> mixer_flags();

}  // namespace pb::lm
