// Tensors of shape [N, C, ...] whose channels are innermost in memory, as the GPU's image kernels want them.
#pragma once

#include <pullback/core/field.h>

namespace pb::detail {

/// The view [N, ..., C] of a tensor [N, C, ...].
inline Tensor channels_moved_last(const Tensor& x) {
  const auto moved = [&](const Shape& s) { return Shape{s[0]} + s.slice(2, x.rank()) + Shape{s[1]}; };
  return x.view(moved(x.shape()), moved(x.strides()));
}

/// The inverse of that.
inline Tensor channels_moved_back(const Tensor& x) {
  const auto moved = [&](const Shape& s) { return Shape{s[0], s[-1]} + s.slice(1, x.rank() - 1); };
  return x.view(moved(x.shape()), moved(x.strides()));
}

/// With no gaps, and aligned.
inline bool is_channels_last(const Tensor& x) { return channels_moved_last(x).is_dense() && x.is_aligned(); }

/// x if it is channels-last, else a copy that is.
inline Tensor channels_last(const Tensor& x) {
  return is_channels_last(x) ? x : channels_moved_back(channels_moved_last(x).copy());
}

/// The memory of a dense result that is not yet written, as a channels-last tensor of the same shape.
inline Tensor laid_channels_last(const Tensor& blank) {
  const Shape moved = channels_moved_last(blank).shape();
  return channels_moved_back(blank.view(moved, dense_strides(moved)));
}

/// Gives an op another layout of a `strided` input. The tape saves that one, so the VJP need not copy it again.
inline void replace_input(Field& input, Tensor laid_out) {
  if (laid_out.is(input)) return;
  input.state.version = laid_out.storage().version();
  input.set(std::move(laid_out));
}

/// For a kernel that takes only dense tensors: makes a `strided` input dense, or else an output's cotangent.
inline void make_dense(Field& input) {
  if (!input.is_placeholder()) replace_input(input, input.dense());
}
inline void make_dense(Buffer& cotangent) { cotangent = cotangent.dense(); }

}  // namespace pb::detail
