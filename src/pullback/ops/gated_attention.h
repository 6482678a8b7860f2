#pragma once

#include <pullback/ops/attention.h>

namespace pb {
namespace ops {

/// o = attention(q, k, v) sigmoid(gate). Qiu et al., "Gated attention for large language models". The tensor-core
/// kernels apply the gate as they store o, so the ungated output is never in memory.
struct GatedAttention {
  In<"B Tq Hq Dqk", saved, strided> q;
  In<"B Tk Hkv Dqk", saved, strided> k;
  In<"B Tk Hkv Dv", saved, strided> v;
  In<"B Tq Hq Dv", saved> gate;
  In<"Offsets", saved, optional, DType::int32> cu_seqlens;
  bool causal = false;
  Index window = 0;
  std::optional<double> scale;
  Out<"B Tq Hq Dv", saved, strided> o{};
  Aux<"B Hq Tq", wide> lse{};
  PB_OP("gated_attention", q, k, v, gate, cu_seqlens, causal, window, scale, o, lse);

  void shapes(Dims& d) const;
  void compose();
  bool cuda_applies() const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

/// `gate` has the shape of the result. With a mask, a bias, sinks or dropout, it takes a pass of its own.
Tensor gated_attention(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& gate,
                       const AttentionOptions& options = {}, Location where = {});

}  // namespace pb
