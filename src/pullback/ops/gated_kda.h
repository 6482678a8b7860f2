#pragma once

#include <pullback/ops/kda.h>

namespace pb {
namespace ops {

/// `kda` with g = kda_gate(x, A_log, dt_bias, lower_bound). The chunkwise kernels apply the gate as they load x, so
/// that neither g nor its gradient is ever in memory. Kimi Team, "Kimi Linear".
struct GatedKda {
  In<"B T H K", saved, strided> q, k;
  In<"B T HV V", saved, strided> v;
  In<"B T HV K_or_1", saved> x;
  In<"HV", saved, wide> A_log;
  In<"HV K_or_1", saved, wide> dt_bias;
  In<"B T HV", saved> beta;
  In<"N HV K V", saved, optional, wide> initial_state{};
  In<"Offsets", saved, optional, DType::int32> cu_seqlens{};
  std::optional<double> lower_bound{}, scale{};
  Index chunk_size = 64;
  Out<"B T HV V"> o{};
  Out<"N HV K V", wide, optional_grad> final_state{};
  Aux<"...", optional, DType::uint8> chunks{};  // as in `kda`
  PB_OP("gated_kda", q, k, v, x, A_log, dt_bias, beta, initial_state, cu_seqlens, lower_bound, scale, chunk_size, o,
        final_state, chunks);

  double query_scale() const;
  /// Whether a VJP may follow.
  bool wants_any_grad() const;
  void shapes(Dims& d) const;
  void compose();
  bool cuda_applies() const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

/// The arguments of `kda_gate`. x has the dtype of q.
struct KdaGateInputs {
  Tensor x, A_log, dt_bias;
  std::optional<double> lower_bound{};
};

/// `kda(q, k, v, kda_gate(gate...), beta, options)`.
KdaResult gated_kda(const Tensor& q, const Tensor& k, const Tensor& v, const KdaGateInputs& gate, const Tensor& beta,
                    const KdaOptions& options = {}, Location where = {});

}  // namespace pb
