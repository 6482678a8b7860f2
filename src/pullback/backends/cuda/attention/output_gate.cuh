// The epilogue of `gated_attention`. With s = sigmoid(gate), the kernels store Y = O * s, which is all that the
// backward needs of O:
//
//   dO = dY * s      dgate = dY * Y * (1 - s)      delta = rowsum(dY * Y)
#pragma once

#include <pullback/backends/cuda/attention/attention.cuh>
#include <pullback/backends/cuda/kit/logistic.cuh>
#include <pullback/backends/cuda/kit/tile.cuh>

namespace pb::cuda {

/// The gates of a head's queries from `first`, without those of the padding.
__device__ inline GlobalRows<const BFloat16> gates_of(const AttentionArguments<BFloat16>& a, int batch, int head,
                                                      int first) {
  return rows_of(a.gate, batch, head, a.by_query.real_rows(), a.v_size).from(first);
}

/// Brings a warp's 16 rows as far as the L2 cache.
template <int Cols>
__device__ __forceinline__ void prefetch_gates(GlobalRows<const BFloat16> gates) {
  const int row = lane_index() / 2;
#pragma unroll
  for (int first = 0; first < Cols; first += 128) {
    const int col = first + lane_index() % 2 * 64;
    if (row < gates.count && col < gates.cols) ptx::prefetch(gates.data + row * gates.stride + col);
  }
}

/// Multiplies a tile whose first column is `first` by the sigmoids of its gates.
template <int Rows, int Cols>
__device__ __forceinline__ void apply_gates(WarpTile<Rows, Cols>& o, GlobalRows<const BFloat16> gates, int first = 0) {
#pragma unroll
  for (int r = 0; r < Rows / 8; ++r) {
    const BFloat16* const own = gates.data + o.row(r) * gates.stride + o.col(0) + first;
    const int cols = o.row(r) < gates.count ? gates.cols - first : 0;
#pragma unroll
    for (int c = 0; c < Cols / 8; ++c) {
      const auto pair = 8 * c < cols ? Pack<BFloat16, 2>::load(own + 8 * c) : Pack<BFloat16, 2>{};
      o.at[r][2 * c] *= fast_sigmoid(pair[0]), o.at[r][2 * c + 1] *= fast_sigmoid(pair[1]);
    }
  }
}

}  // namespace pb::cuda
