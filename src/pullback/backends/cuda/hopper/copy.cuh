// Moving tiles between global memory, shared memory and registers on Hopper.
#pragma once

#include <pullback/backends/cuda/hopper/tensor_map.h>

#include <pullback/backends/cuda/hopper/sync.cuh>

namespace pb::cuda::hopper {

/// The copy engine and the tensor cores swizzle by address, so a tile starts where their pattern does.
template <int Rows, int Cols>
struct alignas(1024) Tile : SharedTile<Rows, Cols> {};

/// Where a tile starts in a [B, T, H, D] tensor.
struct Place {
  int batch, token, head;
};

/// Starts to fill a tile, with zeros past the last token. `sizeof(to)` bytes then arrive at `done`. For one thread.
template <int Rows, int Cols>
__device__ void load(Tile<Rows, Cols>& to, const TileMap<Rows, Cols>& from, Place at, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2, 0, %3, %4}], "
      "[%5];" ::"r"(ptx::shared_address(&to)),
      "l"(&from.map), "r"(at.token), "r"(at.head), "r"(at.batch), "r"(done.address())
      : "memory");
}

/// Likewise for plain bytes, whose number and addresses are multiples of 16.
template <class T>
__device__ void load(T& to, const void* from, Barrier& done) {
  static_assert(sizeof(T) % 16 == 0);
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   ptx::shared_address(&to)),
               "l"(from), "n"(sizeof(T)), "r"(done.address())
               : "memory");
}

/// Brings a tile as far as the L2 cache, while there is no room for it yet.
template <int Rows, int Cols>
__device__ void prefetch(const TileMap<Rows, Cols>& from, Place at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, %1, 0, %2, %3}];" ::"l"(&from.map), "r"(at.token),
               "r"(at.head), "r"(at.batch));
}

/// Starts to add the fp32 values in `from`, whose stores are published, to global memory: each one atomically.
template <class T>
__device__ void add_to_global(void* to, const T& from) {
  static_assert(sizeof(T) % 16 == 0);
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to),
               "r"(ptx::shared_address(&from)), "n"(sizeof(T))
               : "memory");
  asm volatile("cp.async.bulk.commit_group;");
}

/// Waits until the shared memory that this thread has sent to global memory may be overwritten, or given up.
__device__ inline void wait_until_sent() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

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

/// Writes a warp's rows to those of `to` from `first`.
template <int Rows, int AllCols, int Cols>
__device__ __forceinline__ void store(Tile<Rows, AllCols>& to, int first, const Fragments<Cols>& from) {
  static_assert(Cols <= AllCols);
  const int lane = lane_index();
#pragma unroll
  for (int k = 0; k < Cols / 16; ++k) {
    const std::uint32_t(&block)[4] = from.at[k];
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     ptx::shared_address(to.chunk_at(first + lane % 16, lane / 16, 0, 2 * k))),
                 "r"(block[0]), "r"(block[1]), "r"(block[2]), "r"(block[3])
                 : "memory");
  }
}

/// Writes a warp's rows to global memory in whole 128-byte lines. They pass, a panel at a time, through the 16 rows of
/// `scratch` from `first`, so the warp waits for no other.
template <int Cols, int Rows, int ScratchCols>
__device__ __forceinline__ void store(GlobalRows<BFloat16> to, const Fragments<Cols>& from,
                                      Tile<Rows, ScratchCols>& scratch, int first) {
  const int lane = lane_index(), row = lane / 8, chunk = lane % 8;
#pragma unroll
  for (int col = 0; col < Cols; col += 64) {
    store(scratch, first, from.template cols<64>(col));
    __syncwarp();
    uint4 chunks[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      chunks[i] = *reinterpret_cast<const uint4*>(scratch.chunk_at(first + row + i % 2 * 4, chunk, i / 2 * 8, 0));
    }
    BFloat16* place = to.data + row * to.stride + col + 8 * chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i, place += 4 * to.stride) {
      if (row + 4 * i < to.count) __stwb(reinterpret_cast<uint4*>(place), chunks[i]);  // a plain store gets split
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

}  // namespace pb::cuda::hopper
