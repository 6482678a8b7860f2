// What Hopper's attention kernels share (after Shah et al., "FlashAttention-3").
//
// One block stays on each processor, and takes jobs until none is left. A job is 128 rows, queries or keys, and the
// columns that they see. One thread feeds tiles to two warpgroups, which own 64 rows each, and it runs ahead of them
// from one job into the next.
#pragma once

#include <pullback/backends/cuda/attention/score_tiles.cuh>
#include <pullback/backends/cuda/kit/product.cuh>
#include <pullback/backends/cuda/kit/ring_sm90.cuh>
#include <pullback/backends/cuda/kit/row_mask.cuh>
#include <pullback/backends/cuda/kit/unpadded_maps_sm90.cuh>

namespace pb::cuda::sm90 {

using Arguments = AttentionArguments<BFloat16>;

inline constexpr int job_rows = 128, working_warps = 2 * group_warps, block_threads = 3 * group_threads;

struct Job {
  int batch, head, first;
  TokenRange walk;  ///< The columns to visit: never none, unless no job is left.

  __device__ explicit operator bool() const { return walk.begin < walk.end; }
  __device__ Place rows() const { return {batch, first, head}; }
};

/// Jobs differ in length, so a block draws its next only when it is nearly free.
struct Schedule {
  TileOrder order;
  AttentionMask mask;
  int alignment;  ///< Of each walk's start.
  int* drawn;     ///< Starts at 0.

  __device__ Job first() const { return job(static_cast<int>(blockIdx.x)); }
  __device__ Job next() const { return job(static_cast<int>(gridDim.x) + atomicAdd(drawn, 1)); }

 private:
  __device__ Job job(int index) const {
    if (index >= order.jobs()) return {};
    const auto [batch, head, first] = order.job(index);
    const TokenRange walk = mask.seen_by_any(first, job_rows).aligned(alignment);
    return {batch, head, first, walk.size() > 0 ? walk : TokenRange{0, 1}};
  }
};

/// The `HeadMap` of the keys, or one for each of their pieces.
template <int Rows, int Cols>
struct KeyMap : HeadMap<Rows, Cols> {
  explicit KeyMap(const AttentionTensors& t) : HeadMap<Rows, Cols>(t.k) {}
};

template <int Rows>
struct KeyMap<Rows, key_front + key_tail> {
  explicit KeyMap(const AttentionTensors& t)
      : front(t.k.narrowed(3, 0, key_front)), tail(t.tail.k), last_tail(static_cast<int>(t.tail.k.size(2)) - 1) {}

  __device__ Place tail_of(Place at) const { return {at.batch, at.token, std::min(at.head, last_tail)}; }
  __device__ void parts(const auto& f) const { f(front), f(tail); }

  HeadMap<Rows, key_front> front;
  HeadMap<Rows, key_tail> tail;
  int last_tail;
};

/// A tile is a row of panels of 64 columns, so each piece is a tile too.
template <int Rows>
__device__ void load(Tile<Rows, key_front + key_tail>& to, const KeyMap<Rows, key_front + key_tail>& from, Place at,
                     Barrier& done) {
  load(reinterpret_cast<Tile<Rows, key_front>&>(to), from.front, at, done);
  load(reinterpret_cast<Tile<Rows, key_tail>&>(to.bytes[key_front / 64]), from.tail, from.tail_of(at), done);
}

template <int Rows>
__device__ void prefetch(const KeyMap<Rows, key_front + key_tail>& from, Place at) {
  prefetch(from.front, at);
  prefetch(from.tail, from.tail_of(at));
}

/// Starts the product of two tiles of heads, on top of any bias.
template <int Cols, class Where, class Left, class Right>
__device__ __forceinline__ void start_scores(WarpTile<16, Cols>& s, const Where& tile, Left rows, Right columns) {
  if constexpr (Where::edited) {
    tile.load_bias(s);
    start_adding(s, rows, columns.transposed());
  } else {
    start_product(s, rows, columns.transposed());
  }
}

/// The body of a kernel: runs `feed()` on one thread, and `work(row)` on the warps of two groups, where `row` is the
/// warp's first within a job.
template <class Memory, class Feed, class Work>
__device__ __forceinline__ void divide_roles(Memory& shared, Feed feed, Work work) {
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  const int warp = warp_index();
  if (warp >= working_warps) {
    give_up_registers<24>();
    if (warp == working_warps && elect_lane()) feed();
  } else {
    take_registers<240>();
    work(16 * warp);
  }
}

template <class Memory, class Parameters>
void launch_jobs(void (*kernel)(Parameters), Stream stream, const Parameters& parameters) {
  const Index blocks = std::min<Index>(parameters.schedule.order.jobs(), sm_count());
  launch(kernel, {blocks, block_threads, sizeof(Memory)}, stream, parameters);
}

}  // namespace pb::cuda::sm90
