#pragma once

#include <pullback/ops/attention.h>

namespace pb {
namespace ops {

/// `attention` over the k and v that `mla_kv_assemble` makes, with d_nope = Dqk - R and no tables. On Hopper, bf16
/// heads with (d_nope, R, Dv) = (128, 64, 128) are read where they lie, so k is never built.
struct MlaAttention {
  In<"B Tq Hq Dqk", saved, strided> q;
  In<"B Tk Hkv D", saved, strided> kv_latent;
  In<"B Tk R", saved, strided> k_pe;
  In<"Offsets", saved, optional, DType::int32> cu_seqlens;
  bool causal = false;
  Index window = 0;
  std::optional<double> scale;
  Out<"B Tq Hq Dv", saved, strided> o{};
  Aux<"B Hq Tq", wide> lse{};
  PB_OP("mla_attention", q, kv_latent, k_pe, cu_seqlens, causal, window, scale, o, lse);

  Index d_nope() const { return q.cols() - k_pe.cols(); }
  void shapes(Dims& d) const;
  void compose();
  bool cuda_applies() const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

/// q is [B, Tq, Hq, d_nope + R], kv_latent [B, Tk, Hkv, d_nope + Dv] and k_pe [B, Tk, R]; the result is
/// [B, Tq, Hq, Dv]. Any rotation of q and k_pe comes first.
Tensor mla_attention(const Tensor& q, const Tensor& kv_latent, const Tensor& k_pe, const AttentionOptions& options = {},
                     Location where = {});

}  // namespace pb
