// What LoRA's kernels share.
#pragma once

#include <pullback/backends/cuda/gemm/lora_dropout.h>
#include <pullback/core/generator.h>

#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {

struct RowMajor {
  BFloat16* data;
  Index stride;

  __device__ BFloat16* at(int row, int col) const { return data + row * stride + col; }
};

/// Of the columns from `first`.
inline RowMajor row_major(const Buffer& x, Index first = 0) {
  return x.defined() ? RowMajor{x.data<BFloat16>() + first, x.stride(0)} : RowMajor{};
}

__device__ inline std::uint32_t pair_at(const BFloat16* first) { return Pack<BFloat16, 2>::load(first).pairs[0]; }

/// Of an 8 x 8 matrix of bf16, in which lane l has columns 2 (l % 4) and the next of row l / 4.
__device__ inline std::uint32_t transposed(std::uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// A `DropoutMask` with its key in registers.
struct Dropper {
  std::uint64_t seed = 0, draw = 0;
  std::uint32_t last_dropped = 0;

  Dropper() = default;
  __device__ explicit Dropper(DropoutMask mask)
      : seed(mask.key[0]), draw(mask.key[1]), last_dropped(mask.last_dropped) {}

  /// `x` holds the elements from number `first`, a multiple of 8.
  __device__ Pack<BFloat16> operator()(Pack<BFloat16> x, Index first) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RandomBits bits = philox(seed, draw, static_cast<std::uint64_t>(first) / 4 | half);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (bits.word[i] <= last_dropped) x.pairs[2 * half + i / 2] &= i % 2 == 0 ? 0xFFFF0000U : 0xFFFFU;
      }
    }
    return x;
  }
};

}  // namespace pb::cuda
