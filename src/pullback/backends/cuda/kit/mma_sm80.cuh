// The portable half of product.cuh, on ldmatrix and mma.sync.
//
// Each warp reads all of the right operand, so with 16 rows for a warp, shared memory limits the tensor cores. Here a
// warp may therefore hold more: the left operand is then a `View` of four times as many rows, or a `WarpTile`.
#pragma once

#include <pullback/backends/cuda/kit/view.cuh>

namespace pb::cuda::sm80 {
namespace detail {

/// Loads blocks of 16 x 16 of a matrix. Their quarters come by column if `IsLeft`, and otherwise by row.
template <bool IsLeft, int TileRows, bool Transposed>
class Blocks {
 public:
  /// Of the rows from `first`, a multiple of their number.
  template <int Rows, int Cols>
  __device__ __forceinline__ Blocks(View<Rows, Cols, TileRows, Transposed> matrix, int first) {
    const int lane = lane_index(), low = lane / 8 % 2, high = lane / 16;
    const int row = (IsLeft != Transposed ? low : high) * 8 + lane % 8, chunk = IsLeft != Transposed ? high : low;
    const int start = Transposed ? first / 64 * panel_bytes + first % 64 * 2 : first * 128;
    own_ = (16 * matrix.chunk + start + 128 * row) ^ (16 * (chunk ^ lane % 8));
  }

  __device__ __forceinline__ void load(std::uint32_t (&to)[4], int block_row, int block_col) const {
    const int rows = 16 * (Transposed ? block_col : block_row), cols = 16 * (Transposed ? block_row : block_col);
    ptx::load_matrices<Transposed>(to, (own_ ^ (cols % 64 * 2)) + cols / 64 * panel_bytes + rows * 128);
  }

 private:
  static constexpr int panel_bytes = TileRows * 128;
  std::uint32_t own_;
};

// `left_operand<Rows, K>(a)(to, m, k)` gives block (m, k) of the warp's rows.
template <int Rows, int K, int TileRows, bool Transposed>
__device__ __forceinline__ auto left_operand(View<group_warps * Rows, K, TileRows, Transposed> a) {
  const Blocks<true, TileRows, Transposed> blocks(a,
                                                  static_cast<int>(ptx::thread_in_block() / 32 % group_warps) * Rows);
  return [blocks](std::uint32_t(&to)[4], int m, int k) { blocks.load(to, m, k); };
}
template <int Rows, int K>
__device__ __forceinline__ auto left_operand(const Fragments<K>& a) {
  static_assert(Rows == 16);
  return [&a](std::uint32_t(&to)[4], int /*m*/, int k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = a.at[k][i];
  };
}
template <int Rows, int K>
__device__ __forceinline__ auto left_operand(const WarpTile<Rows, K>& a) {
  return [&a](std::uint32_t(&to)[4], int m, int k) {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = a.pair(2 * m + i % 2, 4 * k + i / 2 * 2);
  };
}

}  // namespace detail

template <int Rows, int N, class Left, int K, int TileRows, bool Transposed>
__device__ __forceinline__ void start_adding(WarpTile<Rows, N>& c, const Left& a, View<K, N, TileRows, Transposed> b) {
  const auto load_left = detail::left_operand<Rows, K>(a);
  const detail::Blocks<false, TileRows, !Transposed> right_blocks(b.transposed(), 0);
#pragma unroll
  for (int k = 0; k < K / 16; ++k) {
    std::uint32_t left[Rows / 16][4], right[4];
#pragma unroll
    for (int m = 0; m < Rows / 16; ++m) load_left(left[m], m, k);
#pragma unroll
    for (int n = 0; n < N / 16; ++n) {
      right_blocks.load(right, n, k);
      cuda::detail::multiply_add(c, n, left, right);
    }
  }
}

template <int Rows, int N, class Left, class Right>
__device__ __forceinline__ void start_product(WarpTile<Rows, N>& c, const Left& a, Right b) {
  c = {};
  start_adding(c, a, b);
}

template <int Running, class... Tiles>
__device__ void finish(Tiles&... /*results*/) {}
template <int Running, class... Tiles>
__device__ void finish_after(Tiles&... /*tiles*/) {}

}  // namespace pb::cuda::sm80
