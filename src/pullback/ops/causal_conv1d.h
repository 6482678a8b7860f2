#pragma once

#include <pullback/autograd/call.h>

namespace pb {

enum class ConvActivation : std::uint8_t { silu, none };
constexpr auto names_of(ConvActivation /*tag*/) { return std::array{"silu", "none"}; }

namespace ops {

/// A short convolution over time, for each channel on its own:
///   y[t] = activation(bias + sum_w weight[:, w] x[t - W + 1 + w])
/// The last tap is the current token, and tokens before the start of their sequence count as zero.
struct CausalConv1d {
  In<"B T D", saved> x;
  In<"D W", saved, wide_grad> weight;
  In<"D", saved, optional, wide_grad> bias{};
  In<"Offsets", saved, optional, DType::int32> cu_seqlens{};
  ConvActivation activation = ConvActivation::silu;
  Out<"B T D", cheap> y{};
  PB_OP("causal_conv1d", x, weight, bias, cu_seqlens, activation, y);
  static constexpr bool native_fp32 = true;
  static constexpr int max_taps = 8;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

struct CausalConv1dOptions {
  ConvActivation activation = ConvActivation::silu;
  /// Packed sequences, for B = 1, as in `attention`. Padding gives zeros.
  Tensor cu_seqlens{};
};

/// x is [B, T, D], weight [D, W] with W from 1 to 8, and bias [D] or undefined.
Tensor causal_conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                     const CausalConv1dOptions& options = {}, Location where = {});

}  // namespace pb
