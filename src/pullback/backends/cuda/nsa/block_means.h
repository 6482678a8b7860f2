// The pooling of `nsa` and `nsa_select`.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/tensor.h>

namespace pb::cuda {

/// x [B, T, H, D], with any strides, to the means of its complete blocks: dense [B, T / block_size, H, D] in `dtype`,
/// which is fp32 or that of x.
Tensor block_means(Stream stream, const Tensor& x, Index block_size, DType dtype);

/// The VJP of that, in one dtype: overwrites the dense `to` [B, T, H, D], with zeros in a last partial block.
void spread_means(Stream stream, const Buffer& to, const Tensor& means, Index block_size);

}  // namespace pb::cuda
