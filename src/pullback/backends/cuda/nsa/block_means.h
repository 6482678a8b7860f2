// The pooling of `nsa` and `nsa_select`.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/backends/nsa_blocks.h>

namespace pb::cuda {

/// x [B, T, H, D], with any strides, to the means of its complete blocks: dense [B, T / L, H, D] in `dtype`,
/// which is fp32 or that of x.
Tensor block_means(Stream stream, const Tensor& x, const NsaBlocks& blocks, DType dtype);

/// The VJP of that, in one dtype: overwrites the dense `to` [B, T, H, D], with zeros outside the complete blocks.
void spread_means(Stream stream, const Buffer& to, const Tensor& means, const NsaBlocks& blocks);

}  // namespace pb::cuda
