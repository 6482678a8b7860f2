// How the warps of a Hopper kernel divide the work and wait for each other and for the copy engine.
#pragma once

#include <pullback/backends/cuda/kit/tile.cuh>

namespace pb::cuda::hopper {

inline constexpr int group_warps = 4, group_threads = 32 * group_warps;

/// The warpgroup: four neighbouring warps, which issue each product together.
__device__ inline int group_index() { return warp_index() / group_warps; }

/// True in one lane of the warp, all of whose lanes must call.
__device__ inline bool elect_lane() {
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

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

/// Shows this thread's ordinary stores to shared memory to the tensor cores and the copy engine, which read by another
/// route. A barrier must follow, if another thread starts that read.
__device__ inline void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// `__syncthreads` for one warpgroup.
__device__ inline void sync_group() {
  asm volatile("bar.sync %0, %1;" ::"r"(1 + group_index()), "n"(group_threads) : "memory");
}

/// A barrier in shared memory. A phase ends when all its arrivals have come, and all the bytes that they announced.
class Barrier {
 public:
  /// By one thread, before a `__syncthreads`.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    publish_stores();
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  /// Until the end of `phase`, counted from 0, which must be the current one or the one before. Phase -1 has ended.
  /// A wait that takes 2^26 tries is a bug, so it stops the kernel with an error in place of hanging the card: by a
  /// store to null, since `trap` would join the roles' branches and cost them their registers.
  __device__ void wait(unsigned phase) {
    for (unsigned tries = 0; !has_ended(phase & 1); ++tries) {
      asm volatile("{ .reg .pred p; setp.eq.u32 p, %0, 0x4000000; @p st.volatile.global.u32 [%1], 0; }" ::"r"(tries),
                   "l"(0ULL));
    }
  }

  __device__ std::uint32_t address() const { return ptx::shared_address(&state_); }

 private:
  __device__ bool has_ended(unsigned parity) {
    std::uint32_t ended;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(ended)
                 : "r"(address()), "r"(parity)
                 : "memory");
    return ended != 0;
  }

  std::uint64_t state_;
};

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

}  // namespace pb::cuda::hopper
