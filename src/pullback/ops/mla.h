// What lies between the projections of multi-head latent attention and `attention` itself (DeepSeek-AI,
// "DeepSeek-V2"). A query or key head is d_nope channels that carry no position, and then R rotary ones.
#pragma once

#include <pullback/ops/rope.h>

namespace pb {
namespace ops {

/// Turns the last R = 2 Pairs channels as `rope` does. It reads pair i from channels (2i, 2i + 1) of those, and
/// writes it to (i, i + R/2).
template <bool InPlace>
struct MlaQRotary {
  In<"B T H D", strided, own_grad> q;
  In<"P Pairs", saved, frozen, DType::fp32> cos;
  In<"P Pairs", saved, frozen, DType::fp32> sin;
  In<"B T", saved, optional, DType::int32> positions;
  Index d_nope = -1;  ///< Required.
  std::conditional_t<InPlace, Out<"B T H D", reused<"q">>, Out<"B T H D", strided>> q_out{};
  PB_OP(InPlace ? "mla_q_rope_" : "mla_q_rope", q, cos, sin, positions, d_nope, q_out);

  static constexpr bool native_fp32 = true, is_linear = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

using MlaQRope = MlaQRotary<false>;
using MlaQRopeInPlace = MlaQRotary<true>;

/// Each head of k is the first d_nope channels of kv_latent and then k_pe, turned as by `mla_q_rope` if there are
/// tables. v is the rest of kv_latent. As an output of this op, it needs no zero-filled gradient, which a slice would.
///
/// The VJP's sum over the heads has the bits of PyTorch's: accumulator r, in at least fp32, takes heads r, r + 4, ...,
/// and the total is ((A0 + A1) + A2) + A3. That is rounded before it is turned back, as between two separate ops.
struct MlaKvAssemble {
  In<"B T H D", strided> kv_latent;
  In<"B T R", strided> k_pe;
  In<"P Pairs", saved, optional, frozen, DType::fp32> cos;
  In<"P Pairs", saved, optional, frozen, DType::fp32> sin;
  In<"B T", saved, optional, DType::int32> positions;
  Index d_nope = -1;  ///< Required.
  Out<"B T H Dk", strided> k{};
  Out<"B T H Dv", view_of<"kv_latent">> v{};
  PB_OP("mla_kv_assemble", kv_latent, k_pe, cos, sin, positions, d_nope, k, v);
  static constexpr bool is_linear = true;

  static constexpr int accumulators = 4;

  void shapes(Dims& d) const;
  void forward();
  void vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

/// Turns the channels of q, [B, T, H, d_nope + R], that follow the first d_nope. `positions` are as in `RopeOptions`.
Tensor mla_q_rope(const Tensor& q, Index d_nope, const RopeTables& tables, const Tensor& positions = {},
                  Location where = {});
/// `mla_q_rope` in place: the same bits, written over q's rotary channels. q's history becomes this call.
Tensor mla_q_rope_(const Tensor& q, Index d_nope, const RopeTables& tables, const Tensor& positions = {},
                   Location where = {});

struct MlaKvAssembleResult {
  Tensor k, v;
};

/// From kv_latent [B, T, H, d_nope + Dv] and k_pe [B, T, R], which all heads share: k [B, T, H, d_nope + R], and
/// v [B, T, H, Dv], a view of kv_latent. Without tables, k_pe is taken as it is.
MlaKvAssembleResult mla_kv_assemble(const Tensor& kv_latent, const Tensor& k_pe, Index d_nope,
                                    const RopeTables& tables = {}, const Tensor& positions = {}, Location where = {});

}  // namespace pb
