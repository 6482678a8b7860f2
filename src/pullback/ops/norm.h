// Normalisation over the last axis. The VJPs recompute each row's statistics, which costs no memory traffic.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// y = x / sqrt(mean(x^2) + eps) * weight. Zhang and Sennrich, "Root mean square layer normalization".
/// If `zero_centered`, as in Gemma, the factor is 1 + weight, which is formed in at least fp32.
/// With `residual`, of x's dtype, y is residual plus that norm, times any `scale`. Results and gradients have the bits
/// of the separate ops.
struct RmsNorm {
  In<"*N D", saved> x;
  In<"D", saved, wide_grad> weight;
  double eps = 1e-6;
  bool zero_centered = false;
  In<"*N D", saved, optional, own_grad, free_dtype> residual{};  ///< Not widened, so that the CPU can round to it.
  In<"1", saved, optional, frozen> scale{};
  Out<"*N D", cheap> y{};
  PB_OP("rms_norm", x, weight, eps, zero_centered, residual, scale, y);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

/// y = c / sqrt(mean(c^2) + eps) * weight + bias, where c = x - mean(x). Ba et al., "Layer normalization".
struct LayerNorm {
  In<"*N D", saved> x;
  In<"D", optional, saved, wide_grad> weight;
  In<"D", optional, saved, wide_grad> bias;
  double eps = 1e-5;
  Out<"*N D", cheap> y{};
  PB_OP("layer_norm", x, weight, bias, eps, y);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

/// y = x / sqrt(sum(x^2) + eps).
struct L2Norm {
  In<"*N D", saved> x;
  double eps = 1e-6;
  Out<"*N D", cheap> y{};
  PB_OP("l2_norm", x, eps, y);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

/// y = rms_norm(x, weight) * sigmoid(gate). Kimi Team, "Kimi Linear". With `silu`, as in Gated DeltaNet, the factor is
/// silu(gate). `weight` has the dtype of x, or is fp32 for bf16. `gate` may be some columns of a wider matrix: the GPU
/// reads it where it lies.
struct GatedRmsNorm {
  In<"*N D", saved> x;
  In<"*N D", saved, strided> gate;
  In<"D", saved, wide_grad, free_dtype> weight;
  double eps = 1e-5;
  bool silu = false;
  Out<"*N D", cheap> y{};
  PB_OP("gated_rms_norm", x, gate, weight, eps, silu, y);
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

struct RmsNormOptions {
  double eps = 1e-6;
  bool zero_centered = false;  ///< The factor is 1 + weight.
};

struct GatedRmsNormOptions {
  double eps = 1e-5;
  bool silu = false;  ///< The gate passes through SiLU, and not through the sigmoid.
};

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps = 1e-6, Location where = {});
Tensor rms_norm(const Tensor& x, const Tensor& weight, const RmsNormOptions& options, Location where = {});
/// (residual + rms_norm(x, weight)) scale, in one pass. `scale` is a constant [1], or absent.
Tensor residual_rms_norm(const Tensor& residual, const Tensor& x, const Tensor& weight,
                         const RmsNormOptions& options = {}, const Tensor& scale = {}, Location where = {});
Tensor layer_norm(const Tensor& x, const Tensor& weight = {}, const Tensor& bias = {}, double eps = 1e-5,
                  Location where = {});
Tensor l2_norm(const Tensor& x, double eps = 1e-6, Location where = {});
Tensor gated_rms_norm(const Tensor& x, const Tensor& gate, const Tensor& weight, double eps = 1e-5,
                      Location where = {});
Tensor gated_rms_norm(const Tensor& x, const Tensor& gate, const Tensor& weight, const GatedRmsNormOptions& options,
                      Location where = {});

}  // namespace pb
