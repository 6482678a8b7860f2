// What the kernels that write e4m3 share. A magnitude is the bits of a float without its sign: these are ordered as
// the floats are, with NaN above infinity.
#pragma once

#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {

/// Eight elements of e4m3.
using Fp8Pack = Pack<std::uint32_t, 2>;

/// The smallest power of two that brings a magnitude to at most 448, which is 1.75 * 2^8.
struct Fp8Scale {
  float value, inverse;

  __device__ explicit Fp8Scale(unsigned largest) {
    const int exponent = std::max(static_cast<int>((largest + 0x1FFFFF) >> 23) - 8, 1);
    value = largest == 0 ? 0 : __int_as_float(exponent << 23);
    inverse = __int_as_float((254 - exponent) << 23);
    if (largest >= 0x7F800000) value = inverse = NAN;
  }
};

/// Two bytes, `low` first. It rounds to nearest even, saturates, and keeps NaN.
__device__ inline std::uint32_t pack_e4m3(float low, float high) {
#if __CUDA_ARCH__ >= 890
  std::uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  const auto byte = [](float x) {
    // Times 2^-120, a float has e4m3's exponent, and is subnormal when that is.
    const unsigned bits = __float_as_uint(fminf(fabsf(x), 448) * 0x1p-120F);
    return x != x ? 0x7F : (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 | (__float_as_uint(x) >> 24 & 0x80);
  };
  return byte(low) | byte(high) << 8;
#endif
}

__device__ inline Fp8Pack to_e4m3(const Pack<BFloat16>& x, float factor) {
  const auto pair = [&](int i) { return pack_e4m3(x[i] * factor, x[i + 1] * factor); };
  return {__byte_perm(pair(0), pair(2), 0x5410), __byte_perm(pair(4), pair(6), 0x5410)};
}

/// Stores the 8 columns of `rows` as rows, `stride` bytes apart.
template <int Rows>
__device__ void store_transposed(std::uint8_t* to, Index stride, const Fp8Pack (&rows)[Rows]) {
#pragma unroll
  for (int col = 0; col < 8; ++col, to += stride) {
    // Neighbouring columns share the first step, which interleaves two bytes of two rows.
    const auto two = [&](int row) {
      return __byte_perm(rows[row][col / 4], rows[row + 1][col / 4], col % 4 < 2 ? 0x5140 : 0x7362);
    };
    Pack<std::uint32_t, Rows / 4> words;
#pragma unroll
    for (int i = 0; i < Rows / 4; ++i)
      words[i] = __byte_perm(two(4 * i), two(4 * i + 2), col % 2 == 0 ? 0x5410 : 0x7632);
    store_whole(to, words);
  }
}

/// The largest of the block's magnitudes, for all its threads. They are whole warps, and call this once.
__device__ inline unsigned largest_in_block(unsigned magnitude) {
  __shared__ unsigned of_warp[32];
  const unsigned lane = threadIdx.x % 32;
  magnitude = __reduce_max_sync(~0U, magnitude);
  if (lane == 0) of_warp[threadIdx.x / 32] = magnitude;
  __syncthreads();
  return __reduce_max_sync(~0U, lane < blockDim.x / 32 ? of_warp[lane] : 0);
}

}  // namespace pb::cuda
