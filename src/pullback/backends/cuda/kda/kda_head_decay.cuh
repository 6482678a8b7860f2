// One decay for all channels of a head. A chunk then has 64 `logs`, L_i = log2 D_0i, and D_ij = 2^(L_i - L_j) scales
// the entries of plain products. That exponent is never positive, so nothing overflows.
#pragma once

#include <pullback/backends/cuda/fast_math.cuh>
#include <pullback/backends/cuda/kda/kda_chunkwise.cuh>

namespace pb::cuda::PB_PATH {

using namespace chunkwise;

/// From the g of tokens 2 lane and 2 lane + 1, their logs. The whole warp must call.
__device__ __forceinline__ Pack<float, 2> chunk_logs(float first, float second) {
  // Below this a decay is 0 in fp32. The bound keeps the logs above -2^14, and so their differences right to 2^-10.
  constexpr float lowest = -160;
  const auto in_bits = [](float g) { return g * 1.44269504F < lowest ? lowest : g * 1.44269504F; };  // keeps a NaN
  first = in_bits(first), second = in_bits(second);
  float all = first + second, before = 0;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const float other = __shfl_xor_sync(~0U, all, distance);
    before += (threadIdx.x & distance) != 0 ? other : 0;
    all += other;
  }
  return {before + first, before + first + second};
}

/// Multiplies a warp's rows of a chunk's matrix, from `first`, by D_ij and by `factors`, and clears what lies above the
/// diagonal. So too the diagonal, unless `KeepsDiagonal`.
template <bool KeepsDiagonal = false>
__device__ __forceinline__ void decay_below_diagonal(WarpTile<16, chunk_size>& matrix, int first, const float* logs,
                                                     const float (&factors)[2]) {
  const int row = first + matrix.row(0), col = matrix.col(0);
  const float own[2]{logs[row], logs[row + 8]};
  matrix.for_each([&](float& x, int r, int c) {
    const float decayed = x * factors[r] * fast_exp2(own[r] - column_value(logs + col, c));
    x = row - col + (KeepsDiagonal ? 1 : 0) > c / 2 * 8 + c % 2 - 8 * r ? decayed : 0;
  });
}

}  // namespace pb::cuda::PB_PATH
