// Moving tiles between global and shared memory on Hopper.
#pragma once

#include <pullback/backends/cuda/kit/tensor_map_sm90.h>

#include <pullback/backends/cuda/kit/sync_sm90.cuh>

namespace pb::cuda::hopper {

/// The copy engine and the tensor cores swizzle by address, so a tile starts where their pattern does.
template <int Rows, int Cols>
struct alignas(1024) Tile : SharedTile<Rows, Cols> {};

/// Where a tile starts in a [B, T, H, D] tensor.
struct Place {
  int batch, token, head;
  int column = 0;  ///< A multiple of 64.
};

/// Starts to copy one box of a map, from column `within` of the panel at `at`.
__device__ __forceinline__ void load_box(void* to, const CUtensorMap& map, Place at, int within, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%7, %2, %6, %3, %4}], "
      "[%5];" ::"r"(ptx::shared_address(to)),
      "l"(&map), "r"(at.token), "r"(at.head), "r"(at.batch), "r"(done.address()), "r"(at.column / 64), "r"(within)
      : "memory");
}

/// Starts to fill a tile, with zeros past the last token. `sizeof(to)` bytes then arrive at `done`. For one thread.
template <int Rows, int Cols>
__device__ void load(Tile<Rows, Cols>& to, const TileMap<Rows, Cols>& from, Place at, Barrier& done) {
  load_box(&to, from.map, at, 0, done);
}

/// The same, with zeros past the last channel too.
template <int Rows, int Cols>
__device__ void load(Tile<Rows, Cols>& to, const HeadMap<Rows, Cols>& from, Place at, Barrier& done) {
  load_box(&to, from.map, at, 0, done);
  if (!from.is_narrow) return;
#pragma unroll
  for (int panel = 1; panel < Cols / 64; ++panel) load_box(to.bytes[panel], from.map, at, 64 * panel, done);
}

/// Likewise for the bytes of `from` as they lie, whose number and addresses are multiples of 16.
template <class To, class From>
__device__ void load_image(To& to, const From& from, Barrier& done) {
  static_assert(sizeof(From) % 16 == 0 && sizeof(From) <= sizeof(To));
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   ptx::shared_address(&to)),
               "l"(&from), "n"(sizeof(From)), "r"(done.address())
               : "memory");
}
template <class T, int Count>
__device__ void load(T (&to)[Count], const T* from, Barrier& done) {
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

/// Brings a tile as far as the L2 cache, while there is no room for it yet. Of a narrow head, the first panel.
template <class Map>
__device__ void prefetch(const Map& from, Place at) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {0, %1, %4, %2, %3}];" ::"l"(&from.map), "r"(at.token),
               "r"(at.head), "r"(at.batch), "r"(at.column / 64));
}

template <class T>
__device__ void prefetch(const T& from) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(&from), "n"(sizeof(T)));
}

/// Starts to copy the bytes of `from`, whose stores are published, to global memory.
template <class T>
__device__ void send(void* to, const T& from) {
  static_assert(sizeof(T) % 16 == 0);
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(ptx::shared_address(&from)),
               "n"(sizeof(T))
               : "memory");
  asm volatile("cp.async.bulk.commit_group;");
}

/// Likewise, but adds them as fp32 values: each one atomically.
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

}  // namespace pb::cuda::hopper
