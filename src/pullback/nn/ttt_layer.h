// A layer that trains as it reads (Zhang et al., "Test-Time Training Done Right"): each head owns a small SwiGLU MLP,
// which learns the keys and values of a sequence and is asked the queries. See `ttt`.
#pragma once

#include <pullback/nn/layers.h>
#include <pullback/nn/projection.h>
#include <pullback/ops/ttt.h>

namespace pb {

struct TttLayerOptions {
  Index head_size = 64;
  Index inter_multi = 1;  ///< A head's MLP has this many times `head_size` hidden units.
  double base_lr = 0.01;  ///< The inner rate of a token whose `lr` gives 0. If it is 0, so is every rate.
  bool bias = false;      ///< Of `qkv`, `gate` and `out`.
  bool gate = false;      ///< The merged heads are multiplied by silu(gate(x)).
  bool context = true;    ///< There is a `ctx_lr`, so calls may bring a context.
  Index chunk_size = 64, muon_steps = 0;
  bool causal = true;  ///< If not, the tokens and the context share one update, which every query sees.
};

/// Sizes and settings that make no layer are an `InputError`.
void check(const TttLayerOptions& options);

class TttLayer : public Module {
 public:
  static constexpr double eps = 1e-5;  ///< Of `norm`, and of the lengths of queries and keys.

  /// The parameters, under these names. H heads have d channels and dh hidden units.
  struct Parts {
    Child<Projection> qkv;         ///< To [3, H, d].
    Child<Projection> lr, ctx_lr;  ///< To [3, H]. `ctx_lr` and `gate` may be absent.
    Child<Projection> gate, out;   ///< To and from [H, d].
    Child<RmsNorm> norm;
    Tensor w0, w1, w2;  ///< Each sequence's first fast weights: [H, d, dh], [H, dh, d] and [H, d, dh].
  };
  struct Result {
    Tensor y;
    TttWeights state;  ///< The last fast weights. Head h of sequence n is row n H + h.
  };

  /// Has width / head_size heads. Projections start uniform in +-width^-1/2, and fast weights normal with a variance of
  /// 2 over their inputs.
  explicit TttLayer(Index width, TensorOptions options = {}, const TttLayerOptions& layer = {});
  /// Works on parts that another module has declared.
  TttLayer(Parts parts, const TttLayerOptions& layer);

  /// x is [N, L, width]. The fast weights start as `state`, if there is one, and first learn `context` [N, T, width].
  /// With `cu_seqlens`, x is one row of packed sequences, as in `ttt`. Each starts from that state and context.
  Result operator()(const Located& x, const Tensor& context = {}, const TttWeights& state = {},
                    const Tensor& cu_seqlens = {}) const;

  // The steps round the op, for callers that cut a sequence up themselves. Heads are [N H, L, channels].
  struct Tokens {
    Tensor q, k, v;
    TttRates rates;
  };
  Tokens project(const Tensor& x) const;
  TttWeights initial_state(Index sequences) const;
  Tensor output(const Tensor& o, const Tensor& x) const;

 private:
  Index heads() const { return parts_.w0.size(0); }
  /// [N, L, count H size] as `count` tensors [N H, L, size].
  std::vector<Tensor> split_heads(const Tensor& flat, Index count) const;
  TttRates rates(const Tensor& logits) const;

  Parts parts_;
  TttLayerOptions options_;
};

}  // namespace pb
