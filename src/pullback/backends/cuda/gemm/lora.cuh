// What LoRA's kernels share.
#pragma once

#include <pullback/core/tensor.h>

#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {

struct RowMajor {
  BFloat16* data;
  Index stride;

  __device__ BFloat16* at(int row, int col) const { return data + row * stride + col; }
};

inline RowMajor row_major(const Buffer& x) {
  return x.defined() ? RowMajor{x.data<BFloat16>(), x.stride(0)} : RowMajor{};
}

__device__ inline std::uint32_t pair_at(const BFloat16* first) { return Pack<BFloat16, 2>::load(first).pairs[0]; }

/// Null if `mask` is undefined. A byte of it stands for a pack.
inline const std::uint8_t* bytes_of(const Tensor& mask) {
  return mask.defined() ? static_cast<const std::uint8_t*>(mask.address()) : nullptr;
}

__device__ inline Pack<BFloat16> masked(Pack<BFloat16> x, unsigned kept) {
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if ((kept >> i & 1) == 0) x.pairs[i / 2] &= i % 2 == 0 ? 0xFFFF0000U : 0xFFFFU;
  }
  return x;
}

}  // namespace pb::cuda
