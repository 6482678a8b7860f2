// A [batch, token, head, channel] tensor, as the kernels of both devices see it.
#pragma once

#include <pullback/core/tensor.h>

namespace pb {

template <class T>
struct Heads {
  T* data = nullptr;  ///< Null for a gradient that nobody wants.
  Index batch_stride = 0, token_stride = 0, head_stride = 0, channel_stride = 0;

  /// The first channel of one head of one token.
  PB_HOST_DEVICE T* at(Index batch, Index token, Index head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

/// Of a field or a buffer, which may be undefined. T is const, unless the kernel writes to it.
template <class T, class TensorLike>
Heads<T> heads_of(const TensorLike& tensor) {
  if (!tensor.defined()) return {};
  const Shape& strides = tensor.strides();
  return {tensor.template data<std::remove_const_t<T>>(), strides[0], strides[1], strides[2], strides[3]};
}

/// Whether the channels of every head can be moved in aligned runs of 16 bytes.
inline bool has_aligned_heads(const Tensor& tensor) {
  const Index run = 16 / size_of(tensor.dtype());
  const auto keeps_alignment = [&](int axis) { return tensor.size(axis) == 1 || tensor.stride(axis) % run == 0; };
  return tensor.is_aligned() && tensor.stride(3) == 1 && tensor.size(3) % run == 0 && keeps_alignment(0) &&
         keeps_alignment(1) && keeps_alignment(2);
}

}  // namespace pb
