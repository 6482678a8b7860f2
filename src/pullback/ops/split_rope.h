// What lies between a stacked projection to queries, keys and values, and `attention`.
#pragma once

#include <pullback/ops/rope.h>

namespace pb {

/// The heads that a stacked projection gives. With `qk`, the values are the keys as they are before their norm and
/// RoPE.
enum class HeadParts : std::uint8_t { qkv, qk, q };
constexpr auto names_of(HeadParts /*tag*/) { return std::array{"qkv", "qk", "q"}; }

namespace ops {

/// Cuts x into `heads` heads of q, then `kv_heads` of k and as many of v, all of one size. Those of q and k pass
/// through `rms_norm`, if there are weights, and then through `rope`. With `value_norm`, those of v pass through a norm
/// with no weight. If `parts` is "qk", x has no v, which is made from its k; if it is "q", `kv_heads` is 0.
/// In `gated_split_rope`, each head of q is followed by a head of `gate`, as in Qwen3.5. No output is a view of x.
template <bool Gated>
struct HeadSplit {
  In<"B T W"> x;
  In<"P Pairs", saved, frozen, DType::fp32> cos;
  In<"P Pairs", saved, frozen, DType::fp32> sin;
  In<"B T", saved, optional, DType::int32> positions;
  In<"Dn", saved, optional, wide_grad> q_norm, k_norm;
  Index heads = 0, kv_heads = 0;  ///< Required.
  RopeStyle style = RopeStyle::half;
  double eps = 1e-6;
  bool zero_centered = false, value_norm = false;
  HeadParts parts = HeadParts::qkv;
  Out<"B T H D"> q{};
  Out<"B T G D"> k{}, v{};
  std::conditional_t<Gated, Out<"B T H D">, Aux<"B T H D", optional>> gate{};
  Aux<"B T W", optional> kept{};  ///< x itself, which only the norms' VJP needs.
  PB_OP(Gated ? "gated_split_rope" : "split_rope", x, cos, sin, positions, q_norm, k_norm, heads, kv_heads, style, eps,
        zero_centered, value_norm, parts, q, k, v, gate, kept);

  /// Counts of the heads in x.
  Index gate_heads() const { return Gated ? heads : 0; }
  Index value_heads() const { return parts == HeadParts::qkv ? kv_heads : 0; }
  Index all_heads() const { return heads + gate_heads() + kv_heads + value_heads(); }
  Index head_size() const { return x.cols() / all_heads(); }
  /// On the GPU, a thread takes 32 bytes.
  Index threads_per_head() const { return ceil_div(head_size() * size_of(x.dtype()), 32); }
  /// Whether the GPU needs the kernels that serve Gemma and Qwen3.5.
  bool is_extended() const { return Gated || zero_centered || value_norm || parts == HeadParts::qk; }

  void shapes(Dims& d) const;
  /// The norms run in the scopes "q_norm", "k_norm" and "v_norm".
  void compose();
  bool cuda_applies() const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

using SplitRope = HeadSplit<false>;
using GatedSplitRope = HeadSplit<true>;

}  // namespace ops

/// The weights [D] of the norms over each head: both or neither, or `q` alone where there are no keys.
struct QkNorm {
  Tensor q, k;
  double eps = 1e-6;
  bool zero_centered = false;  ///< The factors are 1 + q and 1 + k.
  bool values = false;         ///< The values are normalised too, with no weight.
};

struct HeadLayout {
  Index heads = 0, kv_heads = 0;
  HeadParts parts = HeadParts::qkv;
};

struct SplitRopeResult {
  Tensor q, k, v;
};

struct GatedSplitRopeResult {
  Tensor q, k, v, gate;
};

/// From x [B, T, (heads + 2 kv_heads) D]: q [B, T, heads, D], and k and v [B, T, kv_heads, D].
SplitRopeResult split_rope(const Tensor& x, Index heads, Index kv_heads, const RopeTables& tables,
                           const RopeOptions& options = {}, const QkNorm& norm = {}, Location where = {});
SplitRopeResult split_rope(const Tensor& x, const HeadLayout& layout, const RopeTables& tables,
                           const RopeOptions& options = {}, const QkNorm& norm = {}, Location where = {});
/// The gate has the shape of q.
GatedSplitRopeResult gated_split_rope(const Tensor& x, const HeadLayout& layout, const RopeTables& tables,
                                      const RopeOptions& options = {}, const QkNorm& norm = {}, Location where = {});

}  // namespace pb
