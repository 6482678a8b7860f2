// Convolution of images and sequences.
#pragma once

#include <pullback/ops/unfold.h>

namespace pb {
namespace ops {

/// y[n, o] = bias[o] + the sum of weight[o, c] slid over x[n, c], unflipped, for the C / groups channels of o's group.
/// The gradients of weight and bias are at least fp32. On the GPU in bf16, y and the gradient of x may be channels-last
/// in memory.
struct Conv2d {
  In<"N C H W", strided, saved_for<"weight">> x;
  In<"O I KH KW", saved_for<"x">, own_grad> weight;
  In<"O", optional, own_grad> bias{};
  Shape stride = {1}, padding = {0}, dilation = {1};
  Index groups = 1;
  Out<"N O OH OW", strided> y{};
  PB_OP("conv2d", x, weight, bias, stride, padding, dilation, groups, y);
  static constexpr bool native_fp32 = true;

  Windows windows() const { return {x.shape().slice(2, 4), weight.shape().slice(2, 4), stride, padding, dilation}; }
  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  bool cuda_applies() const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void compose();
  void vjp();
  static void samples(Samples& s);
};

/// The adjoint of `conv2d` in x, plus a bias: each pixel of x[n, c] adds itself times weight[c] to a window of the
/// M = O / groups channels of its group. `output_padding`, below the stride, adds rows at the bottom and columns at
/// the right. Dumoulin and Visin, "A guide to convolution arithmetic for deep learning".
struct ConvTranspose2d {
  In<"N C H W", strided, saved_for<"weight">> x;
  In<"C M KH KW", saved_for<"x">, own_grad> weight;
  In<"O", optional, own_grad> bias{};
  Shape stride = {1}, padding = {0}, output_padding = {0}, dilation = {1};
  Index groups = 1;
  Out<"N O OH OW", strided> y{};
  PB_OP("conv_transpose2d", x, weight, bias, stride, padding, output_padding, dilation, groups, y);
  static constexpr bool native_fp32 = true;

  /// The convolution that takes `images` of y's shape to x's. This op runs on its routines.
  Conv2d adjoint(const Tensor& images) const { return {images, weight, {}, stride, padding, dilation, groups}; }
  Shape output_shape() const;
  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  bool cuda_applies() const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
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

struct Conv1dOptions {
  Index stride = 1;
  Index padding = 0;  ///< Zeros on each side.
  Index dilation = 1;
  Index groups = 1;
};

/// `conv2d` over one axis: x is [N, C, L], weight [O, C / groups, K] and bias [O].
Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, const Conv1dOptions& options = {},
              Location where = {});

struct ConvTransposeOptions {
  Size2d stride = 1;
  Size2d padding = 0;  ///< Cut from each side of the result.
  Size2d output_padding = 0;
  Size2d dilation = 1;
  Index groups = 1;
};

/// x is [N, C, H, W], weight [C, O / groups, KH, KW] and bias [O]. The result is [N, O, OH, OW], with
/// OH = (H - 1) stride - 2 padding + dilation (KH - 1) + output_padding + 1.
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {},
                        const ConvTransposeOptions& options = {}, Location where = {});

}  // namespace pb
