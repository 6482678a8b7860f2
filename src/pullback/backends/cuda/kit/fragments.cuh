// Moving a warp's rows between its registers and memory.
#pragma once

#include <pullback/backends/cuda/kit/copy.cuh>

namespace pb::cuda::PB_PATH {

/// A warp's 16 rows in bf16 registers, as the left operand of a product takes them.
template <int Cols>
struct Fragments {
  std::uint32_t at[Cols / 16][4];

  /// `first` must be a constant once loops are unrolled.
  template <int Count>
  __device__ __forceinline__ Fragments<Count> cols(int first) const {
    Fragments<Count> part;
#pragma unroll
    for (int i = 0; i < Count / 4; ++i) part.at[i / 4][i % 4] = at[first / 16 + i / 4][i % 4];
    return part;
  }
};

template <int Cols>
__device__ __forceinline__ Fragments<Cols> rounded(const WarpTile<16, Cols>& tile) {
  Fragments<Cols> result;
#pragma unroll
  for (int k = 0; k < Cols / 16; ++k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) result.at[k][i] = tile.pair(i % 2, 4 * k + i / 2 * 2);
  }
  return result;
}

template <int Cols>
__device__ __forceinline__ WarpTile<16, Cols> widened(const Fragments<Cols>& tile) {
  WarpTile<16, Cols> result;
  result.for_each([&](float& x, int r, int c) { x = Pack<BFloat16, 2>{tile.at[c / 4][r + c / 2 % 2 * 2]}[c % 2]; });
  return result;
}

/// What `rounded` lost, rounded in turn. A second product with it gives 16 bits of precision.
template <int Cols>
__device__ __forceinline__ Fragments<Cols> remainder(WarpTile<16, Cols> tile, const Fragments<Cols>& rounded_tile) {
  const WarpTile<16, Cols> kept = widened(rounded_tile);
  tile.for_each([&](float& x, int r, int c) { x -= kept.at[r][c]; });
  return rounded(tile);
}

/// A warp's rows of a tile, from `first`.
template <int Rows, int Cols>
__device__ __forceinline__ Fragments<Cols> load_rows(Tile<Rows, Cols>& from, int first) {
  const int lane = lane_index();
  Fragments<Cols> result;
#pragma unroll
  for (int k = 0; k < Cols / 16; ++k) {
    ptx::load_matrices<false>(result.at[k], from.chunk_at(first + lane % 16, lane / 16, 0, 2 * k));
  }
  return result;
}

/// The transpose of `Rows` rows and 16 columns of a tile, from (`row`, `col`), which are multiples of 16.
template <int Rows, int AllRows, int Cols>
__device__ __forceinline__ Fragments<Rows> load_transposed(Tile<AllRows, Cols>& from, int row, int col) {
  const int lane = lane_index();
  Fragments<Rows> result;
#pragma unroll
  for (int k = 0; k < Rows / 16; ++k) {
    ptx::load_matrices<true>(result.at[k],
                             from.chunk_at(lane / 16 * 8 + lane % 8, lane / 8 % 2, row + 16 * k, col / 8));
  }
  return result;
}

/// The reverse of that.
template <int Rows, int AllRows, int Cols>
__device__ __forceinline__ void store_transposed(Tile<AllRows, Cols>& to, int row, int col,
                                                 const Fragments<Rows>& from) {
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < Rows / 16; ++k) {
    if constexpr (on_hopper) {
      ptx::store_matrices<true>(to.chunk_at(lane / 16 * 8 + lane % 8, lane / 8 % 2, row + 16 * k, col / 8), from.at[k]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        void* chunk = to.chunk_at(lane / 4, i % 2, row + 16 * k + i / 2 * 8, col / 8);
        static_cast<std::uint32_t*>(chunk)[lane % 4] = ptx::transposed(from.at[k][i]);
      }
    }
  }
}

/// Writes a warp's rows to those of `to` from `first`, at the columns from `col`.
template <int Rows, int AllCols, int Cols>
__device__ __forceinline__ void store(Tile<Rows, AllCols>& to, int first, const Fragments<Cols>& from, int col = 0) {
  static_assert(Cols <= AllCols);
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < Cols / 16; ++k) {
    if constexpr (on_hopper) {
      ptx::store_matrices<false>(to.chunk_at(first + lane % 16, lane / 16, 0, col / 8 + 2 * k), from.at[k]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        void* chunk = to.chunk_at(first + lane / 4, i / 2, i % 2 * 8, col / 8 + 2 * k);
        static_cast<std::uint32_t*>(chunk)[lane % 4] = from.at[k][i];
      }
    }
  }
}

/// Writes a warp's rows to global memory in whole 128-byte lines. They pass through the 16 rows of `scratch` from
/// `first`, in parts if it is narrower, so the warp waits for no other. If `Streaming`, they are the first to leave the
/// L2 cache.
template <bool Streaming = false, int Cols, int Rows, int ScratchCols>
__device__ __forceinline__ void store(GlobalRows<BFloat16> to, const Fragments<Cols>& from,
                                      Tile<Rows, ScratchCols>& scratch, int first) {
  constexpr int width = std::min(Cols, ScratchCols), count = width / 16;
  static_assert(Cols % width == 0);
  const int lane = lane_index(), row = lane / 8, chunk = lane % 8;
  BFloat16* const origin = to.data + row * to.stride + 8 * chunk;
#pragma unroll
  for (int col = 0; col < Cols; col += width) {
    store(scratch, first, from.template cols<width>(col));
    __syncwarp();
    uint4 chunks[count];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const void* place = scratch.chunk_at(first + row + i % 2 * 4, chunk, i / 2 % 2 * 8, i / 4 * 8);
      chunks[i] = *static_cast<const uint4*>(place);
    }
#pragma unroll
    for (int i = 0; i < count; ++i) {
      auto* place = reinterpret_cast<uint4*>(origin + i % 4 * 4 * to.stride + col + i / 4 * 64);
      // A plain store would be split in four.
      const bool inside = row + i % 4 * 4 < to.count && 8 * chunk + col + i / 4 * 64 < to.cols;
      if (inside) Streaming ? __stcs(place, chunks[i]) : __stwb(place, chunks[i]);
    }
    __syncwarp();
  }
}

/// A warp's fp32 tile in memory, in the order of its registers: no conflicts in shared memory, whole lines in global.
template <int Cols>
struct RegisterImage {
  float4 at[Cols / 8][32];

  __device__ __forceinline__ void store(const WarpTile<16, Cols>& tile) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < Cols / 8; ++i) {
      at[i][lane] = {tile.at[0][2 * i], tile.at[0][2 * i + 1], tile.at[1][2 * i], tile.at[1][2 * i + 1]};
    }
  }

  __device__ __forceinline__ void add_to(WarpTile<16, Cols>& tile) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < Cols / 8; ++i) {
      const float4 four = at[i][lane];
      tile.at[0][2 * i] += four.x;
      tile.at[0][2 * i + 1] += four.y;
      tile.at[1][2 * i] += four.z;
      tile.at[1][2 * i + 1] += four.w;
    }
  }
};

}  // namespace pb::cuda::PB_PATH
