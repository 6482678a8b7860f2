// Hopper's half of copy.cuh, on the copy engine (TMA). Unless a function takes `Threads`, one thread calls it.
#pragma once

#include <pullback/backends/cuda/kit/tensor_map_sm90.h>

#include <pullback/backends/cuda/kit/place.cuh>

namespace pb::cuda::sm90 {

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
  const int within = from.is_narrow ? at.column : 0;
  at.column -= within;
  load_box(&to, from.map, at, within, done);
  if (!from.is_narrow) return;
#pragma unroll
  for (int panel = 1; panel < Cols / 64; ++panel) load_box(to.bytes[panel], from.map, at, within + 64 * panel, done);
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

/// The copies of one `LoadBarrier::fetch`.
struct Copies {
  Barrier& done;
  int bytes = 0;
};

template <class To, class Map>
__device__ void load(To& to, const Map& from, Place at, Copies& copies) {
  load(to, from, at, copies.done);
  copies.bytes += sizeof(To);
}
template <class To, class From>
__device__ void load_image(To& to, const From& from, Copies& copies) {
  load_image(to, from, copies.done);
  copies.bytes += sizeof(From);
}

template <int Threads>
class LoadBarrier : Barrier {
 public:
  using Barrier::wait;

  __device__ void init() { Barrier::init(1); }

  template <class F>
  __device__ __forceinline__ void fetch(F start_copies) {
    on_one_lane<Threads>([&] {
      Copies copies{*this};
      start_copies(copies);
      arrive_expecting(copies.bytes);
    });
  }
};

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

template <int Threads, class Map>
__device__ void prefetch(const Map& from, Place at) {
  on_one_lane<Threads>([&] { prefetch(from, at); });
}
template <int Threads, class T>
__device__ void prefetch(const T& from) {
  on_one_lane<Threads>([&] { prefetch(from); });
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

template <int Threads, class T>
__device__ void send(void* to, const T& from) {
  on_one_lane<Threads>([&] { send(to, from); });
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

}  // namespace pb::cuda::sm90
