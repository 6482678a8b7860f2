// Warp specialisation on Hopper: one thread feeds tiles to the warpgroups that use them.
#pragma once

#include <pullback/backends/cuda/kit/sync.cuh>

namespace pb::cuda::sm90 {

/// A warpgroup that only feeds the others hands its registers to them. The kernel needs `__launch_bounds__(n, 1)`, and
/// the branches of the two roles must never rejoin.
template <int Count>
__device__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
__device__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

/// Guards `Stages` buffers that one thread fills and whole warps read. Both sides number the items from 0 for as long
/// as the kernel runs, and item n lies in buffer `stage(n)`.
template <int Stages>
class Ring {
 public:
  __device__ static int stage(unsigned n) { return static_cast<int>(n % Stages); }

  __device__ void init(int reading_warps) {
    for (int i = 0; i < Stages; ++i) {
      full_[i].init(1);
      empty_[i].init(32 * reading_warps);
    }
  }

  /// Waits until item n may be written. The writer then arrives once at the result.
  __device__ Barrier& reserve(unsigned n) {
    empty_[stage(n)].wait(n / Stages - 1);
    return full_[stage(n)];
  }
  /// `reserve`, for an item that is just so many bytes from the copy engine.
  __device__ Barrier& reserve(unsigned n, int bytes) {
    Barrier& full = reserve(n);
    full.arrive_expecting(bytes);
    return full;
  }

  /// Waits until item n may be read, and returns its stage.
  __device__ int wait(unsigned n) {
    full_[stage(n)].wait(n / Stages);
    return stage(n);
  }
  /// This thread has finished with item n: its products too.
  __device__ void release(unsigned n) { empty_[stage(n)].arrive(); }

 private:
  Barrier full_[Stages], empty_[Stages];
};

}  // namespace pb::cuda::sm90
