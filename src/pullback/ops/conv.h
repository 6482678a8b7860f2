// Convolution of images.
#pragma once

#include <pullback/ops/unfold.h>

namespace pb {
namespace ops {

/// y[n, o] = bias[o] + the sum of weight[o, c] slid over x[n, c], unflipped, for the C / groups channels of o's group.
/// The VJP unfolds x again, since its columns are KH KW times its size. The gradients of weight and bias are at least
/// fp32.
struct Conv2d {
  In<"N C H W", saved_for<"weight">> x;
  In<"O I KH KW", saved_for<"x">> weight;
  In<"O", optional> bias{};
  Shape stride = {1}, padding = {0}, dilation = {1};
  Index groups = 1;
  Out<"N O OH OW", strided> y{};
  PB_OP("conv2d", x, weight, bias, stride, padding, dilation, groups, y);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void compose();
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

struct ConvOptions {
  Size2d stride = 1;
  Size2d padding = 0;  ///< Zeros on each side.
  Size2d dilation = 1;
  Index groups = 1;
};

/// x is [N, C, H, W], weight [O, C / groups, KH, KW] and bias [O]. The result is [N, O, OH, OW], with
/// OH = (H + 2 padding - dilation (KH - 1) - 1) / stride + 1, rounded down.
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const ConvOptions& options = {},
              Location where = {});

}  // namespace pb
