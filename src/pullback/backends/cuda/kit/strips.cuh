// The tiling of kernels that have parameters for each column of a tall matrix. A thread keeps one pack of columns, with
// their parameters and the sums for their gradients in registers, and walks down a run of rows. A warp is a strip of 32
// packs, and a block is several runs of one strip. The runs are so long that all blocks are resident at once, which
// leaves few partial sums.
#pragma once

#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {

class Strips {
 public:
  static constexpr int warps = 8, threads = 32 * warps;

  /// `resident` is the number of blocks that a multiprocessor holds.
  Strips(Index rows, Index packs, int resident) : rows_(rows), packs_(packs), strips_(ceil_div(packs, 32)) {
    const Index most_bands = std::max<Index>(Index{resident} * sm_count() / std::max<Index>(strips_, 1), 1);
    run_ = std::max(ceil_div(rows, most_bands * warps), shortest_run);
  }

  /// The blocks of one strip. Each gives one row of partial sums.
  Index bands() const { return ceil_div(rows_, run_ * warps); }
  Grid grid() const { return {bands() * strips_, threads}; }

  PartialSums partials_for(const Buffer& gradient) const {
    return {gradient, {bands(), gradient.defined() ? gradient.numel() : 0}};
  }

  __device__ Index band() const { return blockIdx.x / static_cast<unsigned>(strips_); }
  /// Threads past the last pack take the last one, and no rows.
  __device__ Index pack() const { return std::min(own_pack(), packs_ - 1); }
  __device__ Index first_row() const { return (band() * warps + threadIdx.x / 32) * run_; }
  __device__ Index end_row() const { return own_pack() < packs_ ? std::min(first_row() + run_, rows_) : 0; }

  /// Adds up `term` over the block's runs, in order, as number `index` of the `count` sums that each pack has in
  /// `partials`, unless that is null. Every thread of the block must call.
  __device__ void store_sum(float term, float* partials, int index, int count) const {
    if (!partials) return;
    __shared__ float terms[threads];
    __syncthreads();  // an earlier call may still be reading
    terms[threadIdx.x] = term;
    __syncthreads();
    if (threadIdx.x >= 32 || own_pack() >= packs_) return;
#pragma unroll
    for (int warp = 1; warp < warps; ++warp) term += terms[warp * 32 + threadIdx.x];
    partials[(band() * packs_ + own_pack()) * count + index] = term;
  }

 private:
  static constexpr Index shortest_run = 8;

  __device__ Index own_pack() const {
    return Index{blockIdx.x % static_cast<unsigned>(strips_)} * 32 + threadIdx.x % 32;
  }

  Index rows_, packs_, strips_, run_;
};

/// Calls `f.operator()<T, N>()`, with packs of 4 if they divide `cols`. Those of 8 bf16 would double the registers that
/// parameters take, and so halve the threads and gain no bytes in flight.
template <class F>
void with_strip_pack(DType dtype, Index cols, const F& f) {
  with_float(dtype, [&]<class T>() {
    if (cols % 4 == 0) {
      f.template operator()<T, 4>();
    } else {
      f.template operator()<T, 1>();
    }
  });
}

}  // namespace pb::cuda
