// The one form in which the convolution kernels see their work, and the kernels. Images are dense bf16 [N, H, W, C].
#pragma once

#include <pullback/core/settings.h>
#include <pullback/core/tensor.h>

namespace pb::cuda::conv {

/// Along one axis, tap t of window o reads position `o stride + start + t dilation` of the source, or zero if that is
/// outside it. The window's result goes to position `first + o step` of the target.
struct Axis {
  int size, windows, taps, stride, start;
  int dilation;  ///< Negative in an adjoint.
  int first = 0, step = 1;
};

/// target = bias + `filters` slid over `source`. A forward pass is one of these, and a gradient of x is one for each
/// phase of the stride.
struct Correlation {
  Axis down, across;
  Tensor source, target;
  Tensor filters;  ///< [groups, target's channels of a group, taps down, taps across, source's], with any strides.
  Tensor bias;
};

/// For groups of one channel. C is a multiple of 8.
void correlate_depthwise(Stream stream, const Correlation& c);
/// For groups whose channels are multiples of 8 on both sides.
template <KernelPath Path>
void correlate_by_gemm(Stream stream, const Correlation& c);

/// These return the fp32 gradient of `filters`, of which they read only the shape. `target` is the cotangent, and has
/// one pixel for each window.
Tensor filter_gradient_depthwise(Stream stream, const Correlation& c);
template <KernelPath Path>
Tensor filter_gradient_by_gemm(Stream stream, const Correlation& c);

/// How `space_to_depth` cuts one axis: into `count` blocks of `size` pixels, after `padding` zeros.
struct Blocks {
  Index count, size, padding;
};

/// From x [N, C, H, W] with any strides, images whose pixels are its blocks. Their channels are the block's rows,
/// columns and C, in that order, and then zeros up to a multiple of 8.
Tensor space_to_depth(Stream stream, const Tensor& x, Blocks down, Blocks across);

}  // namespace pb::cuda::conv
