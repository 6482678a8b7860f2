// Teams: the threads that share one row, from a part of a warp to a whole block.
#pragma once

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

#include <bit>

namespace pb::cuda {

/// `value` from the lane whose number differs in the bits of `distance`. All 32 lanes must call.
template <class V>
__device__ V shuffle_xor(V value, int distance) {
  std::uint32_t words[sizeof(V) / 4];
  static_assert(sizeof words == sizeof(V));
  memcpy(words, &value, sizeof(V));
#pragma unroll
  for (std::uint32_t& word : words) word = __shfl_xor_sync(~0U, word, distance);
  memcpy(&value, words, sizeof(V));
  return value;
}

/// A block holds a whole number of teams, so short rows fill it as well as long ones do.
struct Team {
  int size;  ///< A power of two.

  /// Enough threads for `each` of a row's `packs` apiece, up to `most`. With fewer than 4, a team's accesses would be
  /// too narrow to coalesce.
  static Team for_row(Index packs, Index each, Index most) {
    const Index threads = std::max(ceil_div(packs, each), std::min<Index>(packs, 4));
    return {static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::min(threads, most))))};
  }

  /// One team for each row, in blocks of at least `threads`.
  Grid grid(Index rows, int threads = 256) const { return per_item(rows * size, std::max(size, threads)); }

  /// This thread's number in its team, and the team's in the grid.
  __device__ int rank() const { return threadIdx.x & (size - 1); }
  __device__ Index index() const { return thread_index() >> (__ffs(size) - 1); }

  /// Combines the team's values in a fixed order, for all its threads. Every thread of the block must call.
  template <class V, class Combine>
  __device__ V reduce(V value, Combine combine) const {
    const auto over_lanes = [&](int lanes) {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        if (distance < lanes) value = combine(value, shuffle_xor(value, distance));
      }
    };
    over_lanes(size);
    if (size <= 32) return value;
    __shared__ V of_warp[32];
    const int warps = size / 32, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    __syncthreads();  // an earlier call may still be reading
    if (lane == 0) of_warp[warp] = value;
    __syncthreads();
    value = of_warp[(warp & -warps) + (lane & (warps - 1))];
    over_lanes(warps);
    return value;
  }
};

/// Sums that share one reduction, and so its barriers.
template <int N>
struct Sums {
  float of[N];

  __device__ Sums over(Team team) const {
    return team.reduce(*this, [](Sums a, const Sums& b) {
#pragma unroll
      for (int i = 0; i < N; ++i) a.of[i] += b.of[i];
      return a;
    });
  }
};

/// Calls `f.operator()<T, N>()` with a float type, and full packs of it if they divide `cols`.
template <class F>
void with_row_packs(DType dtype, Index cols, const F& f) {
  with_float(dtype, [&]<class T>() {
    with_pack<T>(cols % pack_size<T> == 0, [&]<int N>() { f.template operator()<T, N>(); });
  });
}

}  // namespace pb::cuda
