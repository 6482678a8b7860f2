// Token mixers: the part of a decoder's layer through which positions see each other.
#pragma once

#include <pullback/lm/block.h>
#include <pullback/lm/model/rope_cache.h>

namespace pb::lm {

/// Several sequences in one row, which do not see each other. Both tensors are undefined if a row is one sequence.
struct Packing {
  /// int32 [N + 1], from 0: sequence n has tokens cu_seqlens[n] to cu_seqlens[n + 1] - 1. The rest are padding.
  Tensor cu_seqlens;
  Tensor positions;  ///< int32 [1, T]: each token's place in its own sequence; 0 for padding.
};

struct KeysValues {
  Tensor k, v;
};

/// Where a call's tokens stand in their sequences.
struct MixerContext {
  Index start = 0;  ///< The position of the first token.
  std::shared_ptr<RopeCache> rope{};
  /// In generation, the mixer's KV cache or state after `start` tokens, to be brought up to date. Otherwise null.
  NamedTensors* cache = nullptr;
  Packing packing{};
  /// Where a layer leaves its keys and values, cached ones included, for the layers that have it as their `kv_source`;
  /// and where those find them. Null for other layers.
  KeysValues* shared = nullptr;
  /// The residual stream, if the mixer's last `Projection` may take it and add it to the result. A mixer may ignore it.
  Tensor* residual = nullptr;
};

/// Maps [B, T, width] to the same shape. Position t may depend only on positions up to t.
class Mixer : public Block {
 public:
  virtual ~Mixer() = default;
  virtual Tensor operator()(const Tensor& x, const MixerContext& context) const = 0;
};

/// [B, T, H size] as [B, T, H, size].
Tensor as_heads(const Tensor& flat, Index size, Location where = {});

/// Writes `fresh` [B, T, ...] after the first `start` tokens of `kept`, and returns a view of all of them. `kept` is
/// dense, and doubles when it runs out of room, which keeps the cost of a token constant.
Tensor append_to_kv_cache(Tensor& kept, const Tensor& fresh, Index start);

/// These after those in the context's KV cache, which they join. With no cache, these alone.
KeysValues join_kv_cache(const KeysValues& fresh, const MixerContext& context);

/// Causal attention over these keys and values, and those in the context's KV cache, which they join. A query looks
/// back over `window` tokens, or all if that is 0. The result is [B, T, Hq Dv], times the sigmoid of any `gate`
/// [B, T, Hq, Dv].
Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const MixerContext& context, Index window,
              std::optional<double> scale = {}, double dropout = 0, const Tensor& gate = {});

std::shared_ptr<Mixer> make_mixer(const Site& site, const MixerConfig& config);

}  // namespace pb::lm
