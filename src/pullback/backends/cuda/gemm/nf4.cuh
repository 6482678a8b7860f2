// Decoding NF4 in a kernel.
#pragma once

#include <pullback/ops/nf4.h>

#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {

/// The levels lie in 16 different banks of shared memory, so look-ups never conflict.
struct Nf4Levels {
  /// The whole block must call.
  __device__ static const Nf4Levels& load() {
    static __device__ const std::array<float, 16> source = nf4_levels;
    __shared__ Nf4Levels levels;
    if (threadIdx.x < 16) levels.at[threadIdx.x] = source[threadIdx.x];
    __syncthreads();
    return levels;
  }

  /// The high nibble of a byte comes first, so element i is nibble i ^ 1 of the little-endian word.
  template <class T>
  __device__ Pack<T> decode(std::uint32_t word, float scale) const {
    return make_pack<T, pack_size<T>>([&](int i) { return at[word >> 4 * (i ^ 1) & 15] * scale; });
  }

  float at[16];
};

}  // namespace pb::cuda
