#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// The log decay of `kda`. With r = exp(A_log) and z = x + dt_bias, g = -r softplus(z); or, with a `lower_bound` below
/// 0, g = lower_bound sigmoid(r z), which is another model and not a clamp. Kimi Team, "Kimi Linear".
struct KdaGate {
  In<"B T HV K", saved> x;
  In<"HV", saved, wide> A_log;
  In<"HV K", saved, wide> dt_bias;
  std::optional<double> lower_bound{};
  Out<"B T HV K", wide, cheap> g{};
  PB_OP("kda_gate", x, A_log, dt_bias, lower_bound, g);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

/// x is [B, T, HV, K]. `A_log` [HV], `dt_bias` [HV, K] and the result are at least fp32.
Tensor kda_gate(const Tensor& x, const Tensor& A_log, const Tensor& dt_bias, std::optional<double> lower_bound = {},
                Location where = {});

}  // namespace pb
