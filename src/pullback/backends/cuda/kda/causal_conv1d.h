// The kernels of `causal_conv1d`, for the ops that are built on them.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/tensor.h>

namespace pb::cuda {

/// Convolves a range of the channels of x. All tensors are dense, and offsets are not checked here.
struct Convolution {
  Tensor x;  ///< [B, T, channels]
  Tensor weight, bias{}, cu_seqlens{};
  bool silu = true;
  Index first_channel = 0;  ///< The range has as many channels as `weight` has rows.
  /// Unless this is 0, each head of the result goes through `l2_norm`.
  Index head_size = 0;
  float eps = 0;

  /// Whether a `head_size` is possible, given SiLU and no bias.
  bool can_normalize() const;

  /// y and dy have only the range's channels. dx has all of x's, of which the others are left alone.
  void forward(Stream stream, const Buffer& y) const;
  void backward(Stream stream, const Tensor& dy, const Buffer& dx, const Buffer& dweight, const Buffer& dbias) const;
};

}  // namespace pb::cuda
