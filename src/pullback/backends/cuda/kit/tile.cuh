// Tiles for tensor-core kernels: bf16 in shared memory, fp32 in a warp's registers, and the products between them.
// Sizes are template arguments, so a product of mismatched tiles does not compile.
#pragma once

#include <pullback/backends/heads.h>

#include <climits>
#include <pullback/backends/cuda/kit/ptx.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {

__device__ inline int lane_index() { return static_cast<int>(ptx::thread_in_block() % 32); }
/// The shuffle tells the compiler that the result is the same across the warp, so branches on it do not diverge.
__device__ inline int warp_index() { return __shfl_sync(~0U, static_cast<int>(threadIdx.x / 32), 0); }

/// Rows in global memory, each starting on a 16-byte boundary. Those from `count` on, and columns from `cols` on, a
/// multiple of 8, read as zeros and are not written.
template <class T>
struct GlobalRows {
  T* data;
  Index stride;
  int count, cols = INT_MAX;

  __device__ GlobalRows from(int first) const { return {data + first * stride, stride, count - first, cols}; }
};

/// The first `count` tokens of one head.
template <class T>
__device__ GlobalRows<T> rows_of(const Heads<T>& tensor, int batch, int head, int count, int cols = INT_MAX) {
  return {tensor.at(batch, 0, head), tensor.token_stride, count, cols};
}

/// A warp's fp32 matrix, laid out as the tensor cores produce it. Each lane holds a small matrix of its own, whose
/// element [r][c] is [row(r)][col(c)] of the whole; so a row is spread over four neighbouring lanes.
/// Index it only in unrolled loops, or it leaves the registers.
template <int Rows, int Cols>
struct WarpTile {
  static_assert(Rows % 16 == 0 && Cols % 16 == 0);
  static constexpr int lane_rows = Rows / 8, lane_cols = Cols / 4, lanes_per_row = 4;

  float at[lane_rows][lane_cols] = {};

  __device__ static int row(int r) { return 8 * r + lane_index() / 4; }
  __device__ static int col(int c) { return 8 * (c / 2) + 2 * (lane_index() % 4) + c % 2; }

  /// Calls `f(element, r, c)` for each of this lane's elements.
  template <class F>
  __device__ __forceinline__ void for_each(F f) {
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
#pragma unroll
      for (int c = 0; c < lane_cols; ++c) f(at[r][c], r, c);
    }
  }

  __device__ __forceinline__ void scale(float factor) {
    for_each([&](float& x, int /*r*/, int /*c*/) { x *= factor; });
  }
  __device__ __forceinline__ void scale_rows(const float (&factors)[lane_rows]) {
    for_each([&](float& x, int r, int /*c*/) { x *= factors[r]; });
  }

  /// Elements [r][c] and [r][c + 1] in bf16.
  __device__ std::uint32_t pair(int r, int c) const { return pack_bf16(at[r][c], at[r][c + 1]); }
};

/// From an array with a value for each column of a `WarpTile`, that of `col(c)`. `own` points to that of `col(0)`.
__device__ __forceinline__ float column_value(const float* own, int c) {
  return Pack<float, 2>::load(own + c / 2 * 8)[c % 2];
}

/// A bf16 matrix in shared memory, as panels of 64 columns. The 16-byte chunk c of a panel's row r lies at place
/// c ^ (r % 8), so that eight chunks cover all banks whether they come from one row or from one column.
template <int Rows, int Cols>
struct alignas(128) SharedTile {
  static_assert(Rows % 16 == 0 && Cols % 64 == 0);

  unsigned char bytes[Cols / 64][Rows * 128];

  /// The chunk that is `rows` (a multiple of 8) and `chunks` away from a lane's own place, (`row`, `chunk`), where
  /// `chunk` < 8 has no bit in common with `chunks`. Split this way, constant distances become immediate offsets.
  __device__ unsigned char* chunk_at(int row, int chunk, int rows, int chunks) {
    return bytes[chunks / 8] + rows * 128 + ((row * 128 + ((chunk ^ row) & 7) * 16) ^ (chunks % 8 * 16));
  }

  /// Starts to fill `Used` columns. All `Threads` of a block, a warpgroup or a warp must call.
  template <int Threads, int Used = Cols>
  __device__ __forceinline__ void load_async(GlobalRows<const BFloat16> from) {
    constexpr int rows_at_once = Threads / 8;
    const unsigned thread = ptx::thread_in_block() % Threads;
    const int row = static_cast<int>(thread / 8), chunk = static_cast<int>(thread % 8);
    const BFloat16* source = from.data + row * from.stride + 8 * chunk;
#pragma unroll
    for (int r = 0; r < Rows; r += rows_at_once, source += rows_at_once * from.stride) {
      if (r + rows_at_once > Rows && row + r >= Rows) break;
#pragma unroll
      for (int c = 0; c < Cols / 8; c += 8) {
        if (8 * (c + 8) > Used && 8 * (c + chunk) >= Used) break;
        ptx::copy_async(chunk_at(row + r % 8, chunk, r / 8 * 8, c), source + 8 * c,
                        row + r < from.count && 8 * (c + chunk) < from.cols);
      }
    }
  }
};

namespace detail {

/// Adds a B^T to columns 16 n to 16 n + 15 of c, where a is [Rows, 16] and b [16, 16], in the order top left, top
/// right, bottom left, bottom right.
template <int Rows, int Cols>
__device__ __forceinline__ void multiply_add(WarpTile<Rows, Cols>& c, int n, const std::uint32_t (&a)[Rows / 16][4],
                                             const std::uint32_t (&b)[4]) {
#pragma unroll
  for (int m = 0; m < Rows / 16; ++m) {
    float(&top)[Cols / 4] = c.at[2 * m], (&bottom)[Cols / 4] = c.at[2 * m + 1];
    ptx::mma(top[4 * n], top[4 * n + 1], bottom[4 * n], bottom[4 * n + 1], a[m], b[0], b[1]);
    ptx::mma(top[4 * n + 2], top[4 * n + 3], bottom[4 * n + 2], bottom[4 * n + 3], a[m], b[2], b[3]);
  }
}

}  // namespace detail

/// Rounds a warp's tile to bf16 and stores it in whole 128-byte lines. It passes through `Rows` rows of `scratch` from
/// `first`, which no other warp may be using.
template <int Rows, int Cols, int AllRows, int AllCols>
__device__ __forceinline__ void store(GlobalRows<BFloat16> to, const WarpTile<Rows, Cols>& tile,
                                      SharedTile<AllRows, AllCols>& scratch, int first) {
  static_assert(Cols <= AllCols);
  const int lane = lane_index();
  __syncwarp();
#pragma unroll
  for (int r = 0; r < Rows / 8; ++r) {
#pragma unroll
    for (int c = 0; c < Cols / 8; ++c) {
      reinterpret_cast<std::uint32_t*>(scratch.chunk_at(first + lane / 4, 0, 8 * r, c))[lane % 4] = tile.pair(r, 2 * c);
    }
  }
  __syncwarp();
#pragma unroll
  for (int r = 0; r < Rows; r += 4) {
    const int row = r + lane / 8;
#pragma unroll
    for (int c = 0; c < Cols / 8; c += 8) {
      const auto chunk = *reinterpret_cast<const Pack<BFloat16>*>(scratch.chunk_at(first + row, lane % 8, 0, c));
      if (row < to.count && 8 * (c + lane % 8) < to.cols) chunk.store(to.data + row * to.stride + 8 * (c + lane % 8));
    }
  }
}

}  // namespace pb::cuda
