// M = (I + L)^-1 for a chunk's strictly lower triangular L, by forward substitution in blocks of 16. Products of powers
// of L would be quicker, but lose everything where keys repeat.
//
// Each warp inverts its block of the diagonal in fp32, which gives D_i. Warp j then makes its rows of M^T on the tensor
// cores, with 16 bits of each operand:
//
//   X_j = D_j^T        X_i = -(sum_{j <= k < i} X_k L_ik^T) D_i^T   for i > j
#pragma once

#include <pullback/backends/cuda/kda/kda_chunkwise.cuh>
#include <pullback/backends/cuda/kit/split_product.cuh>

namespace pb::cuda::PB_PATH {

using namespace chunkwise;

class Inverse {
 public:
  static constexpr int blocks = chunk_size / 16;

  using Block = WarpTile<16, 16>;
  using Rows = Block[blocks];  ///< A warp's 16.

  struct alignas(16) Term : Fragments<16> {};

  struct Memory {
    /// L_ik below the diagonal and -D_i on it, each as the lanes hold its two terms.
    Term right[blocks * (blocks + 1) / 2][2][32];
    alignas(16) float diagonal[blocks][16][20];  ///< L_ii^T, and then D_i^T.
  };

  /// Calls `f(i, X_i)` for each block of the warp's rows of M^T. The whole block of four warps must call.
  template <class F>
  __device__ __forceinline__ static void transposed(Rows& l, Memory& shared, F f) {
    const int warp = warp_index();
    auto& own = shared.diagonal[warp];
#pragma unroll
    for (int k = 0; k < blocks; ++k) {
      if (k < warp) share(shared, warp, k, l[k]);
      if (k == warp) l[k].for_each([&](float x, int r, int c) { own[Block::col(c)][Block::row(r)] = x; });
    }
    invert(own);
    Block minus_d;
    minus_d.for_each([&](float& x, int r, int c) { x = -own[Block::col(c)][Block::row(r)]; });
    share(shared, warp, warp, minus_d);
    __syncthreads();

    Split<16> solved[blocks];
#pragma unroll
    for (int i = 0; i < blocks; ++i) {
      Block result;
      if (i == warp) result.for_each([&](float& x, int r, int c) { x = own[Block::row(r)][Block::col(c)]; });
      if (i > warp) {
        Block sum;
#pragma unroll
        for (int k = 0; k < i; ++k) add_product(sum, solved[k], block_at(shared, i, k));
        add_product(result, split(sum), block_at(shared, i, i));
      }
      solved[i] = split(result);
      f(i, solved[i]);
    }
  }

 private:
  __device__ __forceinline__ static void share(Memory& shared, int i, int k, const Block& block) {
    const Split<16> terms = split(block);
    auto& to = shared.right[i * (i + 1) / 2 + k];
    to[0][lane_index()] = {terms.high};
    to[1][lane_index()] = {terms.low};
  }

  __device__ __forceinline__ static Split<16> block_at(const Memory& shared, int i, int k) {
    const auto& from = shared.right[i * (i + 1) / 2 + k];
    const Term high = from[0][lane_index()], low = from[1][lane_index()];
    return {high, low};
  }

  /// From L^T to the transpose of (I + L)^-1. A lane finds one column.
  __device__ __forceinline__ static void invert(float (&matrix)[16][20]) {
    const int lane = lane_index();
    auto column = make_pack<float, 16>([&](int i) { return i == lane ? 1.0F : 0.0F; });
    __syncwarp();
#pragma unroll
    for (int j = 0; j < 15; ++j) {
      const auto l = Pack<float, 16>::load(matrix[j]);
#pragma unroll
      for (int i = j + 1; i < 16; ++i) column[i] = fmaf(-l[i], column[j], column[i]);
    }
    __syncwarp();
    if (lane < 16) column.store(matrix[lane]);
    __syncwarp();
  }
};

/// The shared memory through which a block of four warps writes a chunk's two terms of M^T, and its Aqk.
class ChunkMatrices {
 public:
  /// From each warp's rows of L = beta Akk and of Aqk. The whole block must call.
  __device__ __forceinline__ void write(Inverse::Rows& l, const WarpTile<16, chunk_size>& aqk, Panel* to) {
    const int row = 16 * warp_index();
    store(results_[2], row, rounded(aqk));
    Inverse::transposed(l, inverse_, [&](int block, const Split<16>& terms) {
      store(results_[0], row, terms.high, 16 * block);
      store(results_[1], row, terms.low, 16 * block);
    });
    publish_stores();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 3; ++i) {  // a warp's rows lie together
      send<32>(to[i].chunk_at(0, 0, row, 0),
               *reinterpret_cast<const SharedTile<16, chunk_size>*>(results_[i].chunk_at(0, 0, row, 0)));
    }
    wait_until_sent();
  }

 private:
  Tile<chunk_size, chunk_size> results_[3];
  Inverse::Memory inverse_;
};

}  // namespace pb::cuda::PB_PATH
