// Moving tiles between global and shared memory. Every one of `Threads`, which are a block, a warpgroup or a warp,
// makes these calls; on Hopper one of them then tells the copy engine, and elsewhere each copies its share.
//
//   LoadBarrier<Threads> loaded;                   // in shared memory; one thread calls init() before a __syncthreads
//   loaded.fetch([&](auto& copies) {
//     load(tile, map, place, copies);              // from a TileMap or a HeadMap, with zeros past the tensor's ends
//     load_image(to, from, copies);                // bytes as they lie, whose number and addresses are multiples of 16
//   });
//   loaded.wait(n);                                // any thread, for the nth fetch, before the next one is made
//
//   prefetch<Threads>(map, place);                 // as far as the L2 cache; likewise an object in global memory
//   send<Threads>(to, from);                       // the reverse of load_image, after publish_stores() and a barrier;
//   wait_until_sent();                             // this and a barrier come before `from` is overwritten
#pragma once

#ifdef PB_SM90
#include <pullback/backends/cuda/kit/copy_sm90.cuh>
#else
#include <pullback/backends/cuda/kit/copy_sm80.cuh>
#endif

namespace pb::cuda::PB_PATH {

template <class T, int Count, class Done>
__device__ void load(T (&to)[Count], const T* from, Done& done) {
  load_image(to, *reinterpret_cast<const T(*)[Count]>(from), done);
}

/// Zeros the rows from `first` on, where loads have run into another sequence. The whole block must call.
template <int Threads, class... Tiles>
__device__ __forceinline__ void clear_rows(int first, Tiles&... tiles) {
  const auto clear = [&](auto& tile) {
    for (auto& panel : tile.bytes) {
#pragma unroll 1
      for (unsigned i = 128 * first + 16 * threadIdx.x; i < sizeof(panel); i += 16 * Threads) {
        *reinterpret_cast<uint4*>(panel + i) = {};
      }
    }
  };
  (clear(tiles), ...);
  publish_stores();
  __syncthreads();
}

/// Writes a tile to global memory. All `Threads` of the block must call.
template <int Threads, int Rows, int Cols>
__device__ __forceinline__ void store(GlobalRows<BFloat16> to, Tile<Rows, Cols>& from) {
  constexpr int rows_at_once = Threads / 8, rounds = Rows / rows_at_once, count = rounds * Cols / 64;
  const int row = static_cast<int>(ptx::thread_in_block() / 8), chunk = lane_index() % 8;
  uint4 chunks[count];
#pragma unroll
  for (int i = 0; i < count; ++i) {
    chunks[i] = *reinterpret_cast<const uint4*>(from.chunk_at(row, chunk, i % rounds * rows_at_once, i / rounds * 8));
  }
#pragma unroll
  for (int i = 0; i < count; ++i) {
    const int r = row + i % rounds * rows_at_once;
    if (r < to.count && i / rounds * 64 + 8 * chunk < to.cols)
      __stwb(reinterpret_cast<uint4*>(to.data + r * to.stride + i / rounds * 64 + 8 * chunk), chunks[i]);
  }
  __syncwarp();
}

}  // namespace pb::cuda::PB_PATH
