// What lies between a stacked projection to queries, keys and values, and `attention`.
#pragma once

#include <pullback/ops/rope.h>

namespace pb {
namespace ops {

/// Cuts x into `heads` heads of q, then `kv_heads` of k and as many of v, all of one size. Those of q and k pass
/// through `rms_norm`, if there are weights, and then through `rope`. No output is a view of x.
struct SplitRope {
  In<"B T W"> x;
  In<"P Pairs", saved, frozen, DType::fp32> cos;
  In<"P Pairs", saved, frozen, DType::fp32> sin;
  In<"B T", saved, optional, DType::int32> positions;
  In<"Dn", saved, optional, wide_grad> q_norm, k_norm;
  Index heads = 0, kv_heads = 0;  ///< Required.
  RopeStyle style = RopeStyle::half;
  double eps = 1e-6;
  Out<"B T H D"> q{};
  Out<"B T G D"> k{}, v{};
  Aux<"B T W", optional> kept{};  ///< x itself, which only the norms' VJP needs.
  PB_OP("split_rope", x, cos, sin, positions, q_norm, k_norm, heads, kv_heads, style, eps, q, k, v, kept);

  Index head_size() const { return x.cols() / (heads + 2 * kv_heads); }

  void shapes(Dims& d) const;
  /// The norms run in the scopes "q_norm" and "k_norm".
  void compose();
  bool cuda_applies() const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

/// The weights [D] of Qwen3's norms over each head: both or neither.
struct QkNorm {
  Tensor q, k;
  double eps = 1e-6;
};

struct SplitRopeResult {
  Tensor q, k, v;
};

/// From x [B, T, (heads + 2 kv_heads) D]: q [B, T, heads, D], and k and v [B, T, kv_heads, D].
SplitRopeResult split_rope(const Tensor& x, Index heads, Index kv_heads, const RopeTables& tables,
                           const RopeOptions& options = {}, const QkNorm& norm = {}, Location where = {});

}  // namespace pb
