// The skeleton of softmax and the losses: a team passes over its row to reduce it, and again to write the result. Their
// rows are as long as a vocabulary, so it is shared memory that keeps them in between. A block takes at most half of
// it (on Hopper, 28,672 fp32), so that one can read while another writes. The rest of a longer row is read twice.
#pragma once

#include <pullback/backends/cuda/fast_math.cuh>
#include <pullback/backends/cuda/kit/team.cuh>
#include <pullback/backends/cuda/pack.cuh>

#include <cfloat>
#include <functional>

namespace pb::cuda {

inline constexpr int two_pass_threads = 512;

/// `Item` is what a thread loads at once: a pack, or one from each of several tensors.
template <class Item>
class TwoPass {
 public:
  /// For `rows` rows of `items` items.
  TwoPass(Index rows, Index items) : team(Team::for_row(items, 8, two_pass_threads)), rows_(rows), items_(items) {
    steps_ = ceil_div(items, team.size);
    slots_ = static_cast<int>(std::min<Index>(steps_, (shared_memory_limit() / 2 - static_bytes) / slot_bytes()));
  }

  Grid grid() const {
    Grid grid = team.grid(rows_);
    grid.shared_bytes = slots_ * slot_bytes();
    return grid;
  }

  __device__ Index row() const { return team.index(); }
  /// Teams past the last row touch no memory, but must reach every barrier.
  __device__ bool live() const { return row() < rows_; }
  __device__ bool owns(Index item) const { return (item & (team.size - 1)) == team.rank(); }

  /// Calls `use(load(i))` for each of this thread's items.
  template <class Load, class Use>
  __device__ void first(Load load, Use use) const {
    stream<false>(0, load, [&](Index step, const Item& item) {
      if (step < slots_) kept(step) = item;
      use(item);
    });
    __syncwarp();
  }

  /// Calls `use(i, load(i))`, after a reduction over the team. `use` may overwrite any of the items up to i.
  template <class Load, class Use>
  __device__ void second(Load load, Use use) const {
    const int own_slots = static_cast<int>(std::min<Index>(own_steps(), slots_));
#pragma unroll 2
    for (int step = 0; step < own_slots; ++step) use(item_at(step), Item(kept(step)));
    stream<true>(slots_, load, [&](Index step, const Item& item) { use(item_at(step), item); });
  }

  Team team;

 private:
  static constexpr int static_bytes = 1024, in_flight = sizeof(Item) > 16 ? 2 : 4;

  static int shared_memory_limit() {
    static const int limit = [] {
      int device = 0, bytes = 0;
      check(cudaGetDevice(&device), "finding the GPU");
      check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "asking about the GPU");
      return bytes;
    }();
    return limit;
  }
  int slot_bytes() const { return team.grid(1).threads * static_cast<int>(sizeof(Item)); }

  __device__ Index item_at(Index step) const { return step * team.size + team.rank(); }
  __device__ Index own_steps() const { return live() ? steps_ - (item_at(steps_ - 1) >= items_) : 0; }
  /// A thread reads only what it wrote, so the slots need no barrier.
  __device__ Item& kept(Index step) const {
    extern __shared__ uint4 two_pass_slots[];
    return reinterpret_cast<Item*>(two_pass_slots)[static_cast<int>(step) * blockDim.x + threadIdx.x];
  }

  template <bool Overwrites, class Load, class Use>
  __device__ void stream(Index first_step, Load load, Use use) const {
    for (Index step = first_step; step < steps_; step += in_flight) {
      const int count = static_cast<int>(std::clamp(own_steps() - step, Index{0}, Index{in_flight}));
      const Index first_item = item_at(step);
      Item items[in_flight];
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        if (k < count) items[k] = load(first_item + k * team.size);
      }
      if (Overwrites) __syncthreads();
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        if (k < count) use(step + k, items[k]);
      }
    }
  }

  Index rows_, items_, steps_;
  int slots_;
};

/// total = sum(exp(z - top)), where top = max(z), built in one pass (Milakov and Gimelshein, "Online normalizer
/// calculation for softmax"). The two stay apart, since top + log(total) would lose the logarithm's digits at 1e4.
struct Normalizer {
  float top, total;

  /// `top` starts finite, so that a run of -inf adds exp(-inf), not exp(-inf + inf). z is `map` of what is loaded.
  template <class T, int N, class Load, class Map = std::identity>
  __device__ static Normalizer of(const TwoPass<Pack<T, N>>& passes, Load load, Map map = {}) {
    Normalizer own{-FLT_MAX, 0};
    passes.first(load, [&](const Pack<T, N>& loaded) {
      float z[N], top = own.top;
#pragma unroll
      for (int i = 0; i < N; ++i) z[i] = map(loaded[i]), top = fmaxf(top, z[i]);
      own = {top, own.total * fast_exp(own.top - top)};
#pragma unroll
      for (int i = 0; i < N; ++i) own.total += fast_exp(z[i] - top);
    });
    const float top = passes.team.reduce(own.top, [](float a, float b) { return fmaxf(a, b); });
    return {top, Sums<1>{own.total * fast_exp(own.top - top)}.over(passes.team).of[0]};
  }
};

}  // namespace pb::cuda
