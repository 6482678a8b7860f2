// Softmax attention.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// o = softmax(scale q k^T) v, over the keys that each query sees (Vaswani et al., "Attention is all you need").
/// Query head h uses key and value head h / (Hq / Hkv). A query that sees nothing gives zeros.
/// Query i sits at p = i + Tk - Tq, level with the keys at their end. If `causal`, it sees key j only if j <= p; with
/// a `window` above 0, only if |p - j| < window. `cu_seqlens` packs sequences, for B = 1 and Tq = Tk: it starts at 0,
/// tokens cu_seqlens[n] to cu_seqlens[n + 1] - 1 see only each other, and those after the last sequence are padding,
/// which may hold anything and gives zeros.
/// `mask` and `bias` broadcast to [B, Hq, Tq, Tk]. `bias` is added to the scaled scores. A key is hidden where `mask`
/// is false, or `bias` is -1e7 or less. `sinks` gives each head one more score in every softmax, with a value of zero.
/// `dropout` zeros that share of the weights, rounded to a multiple of 2^-16, and scales up the rest; `key` decides
/// which.
struct Attention {
  In<"B Tq Hq Dqk", saved, strided> q;
  In<"B Tk Hkv Dqk", saved, strided> k;
  In<"B Tk Hkv Dv", saved, strided> v;
  In<"Offsets", saved, optional, DType::int32> cu_seqlens;
  bool causal = false;
  Index window = 0;
  std::optional<double> scale;
  In<"...", saved, optional, strided, DType::boolean> mask{};
  In<"...", saved, optional, strided, wide> bias{};
  In<"Hq", saved, optional, wide> sinks{};
  In<"2", saved, optional, DType::int64> key{};
  double dropout = 0;
  Out<"B Tq Hq Dv", saved, strided> o{};
  Aux<"B Hq Tq", wide> lse{};  // log of the softmax's denominator; +inf for an empty row, which makes its weights 0
  PB_OP("attention", q, k, v, cu_seqlens, causal, window, scale, mask, bias, sinks, key, dropout, o, lse);

  static constexpr bool native_fp32 = true;
  static constexpr int max_head_size = 512;
  static constexpr int max_length = 1'000'000'000;  // so that the sum of two positions fits an int

  double score_scale() const;
  Shape score_shape() const { return {q.size(0), q.size(2), q.size(1), k.size(1)}; }
  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

/// Query i sits at position p = i + Tk - Tq among the keys, so the last query is level with the last key.
struct AttentionOptions {
  bool causal = false;          ///< A query sees key j only if j <= p.
  Index window = 0;             ///< If not 0, a query sees key j only if |p - j| < window.
  std::optional<double> scale;  ///< Of the scores; by default 1 / sqrt(Dqk).
  /// Packed sequences, for B = 1 and Tq = Tk: integers [N + 1] that start at 0 and never decrease. Tokens
  /// cu_seqlens[n] to cu_seqlens[n + 1] - 1 see only each other, and those from cu_seqlens[N] on are padding.
  Tensor cu_seqlens;
  Tensor mask;         ///< bool, broadcast to [B, Hq, Tq, Tk]: true where a query may see a key.
  Tensor bias;         ///< Broadcast likewise, and added to the scaled scores. -1e7 or less hides a key.
  Tensor sinks;        ///< [Hq]: one more score in each softmax, which is not scaled and has no value.
  double dropout = 0;  ///< The share of the weights to drop, by the next key of this thread's generator.
};

/// q is [B, Tq, Hq, Dqk], k [B, Tk, Hkv, Dqk] and v [B, Tk, Hkv, Dv]; the result is [B, Tq, Hq, Dv].
/// Hq is a multiple of Hkv, heads have 1 to 512 channels, and all values are finite, hidden ones too, except in the
/// padding of `cu_seqlens`. Memory is linear in the lengths, but for `bias`'s gradient and two fp32 tables of the shape
/// that `mask` and `bias` broadcast to together. On the GPU, bf16 runs on tensor cores if 8 divides Dqk and Dv.
Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {},
                 Location where = {});

}  // namespace pb
