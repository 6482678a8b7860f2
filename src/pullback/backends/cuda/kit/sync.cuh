// How the warps of a kernel divide the work, and wait for each other and for copies.
#pragma once

#include <pullback/backends/cuda/kit/path.h>

#include <pullback/backends/cuda/kit/tile.cuh>

namespace pb::cuda::PB_PATH {

inline constexpr int group_warps = 4, group_threads = 32 * group_warps;

/// The warpgroup: four neighbouring warps, which issue each product together.
__device__ inline int group_index() { return warp_index() / group_warps; }

/// True in one lane of the warp, all of whose lanes must call.
__device__ inline bool elect_lane() {
#ifdef PB_SM90
  std::uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
#else
  return lane_index() == 0;
#endif
}

/// Runs `f` on one of the `Threads` that call: a block, a warpgroup or a warp.
template <int Threads, class F>
__device__ __forceinline__ void on_one_lane(F f) {
  if (warp_index() % (Threads / 32) == 0 && elect_lane()) f();
  __syncwarp();
}

/// Shows this thread's ordinary stores to shared memory to Hopper's tensor cores and copy engine, which read by
/// another route. A barrier must follow, if another thread starts that read.
__device__ inline void publish_stores() {
  if constexpr (on_hopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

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
#ifdef PB_SM90
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
#else
  /// Arrives once the copies that this thread has started have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
#endif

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
    asm volatile(
#ifdef PB_SM90
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#else
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
#endif
        : "=r"(ended)
        : "r"(address()), "r"(parity)
        : "memory");
    return ended != 0;
  }

  std::uint64_t state_;
};

}  // namespace pb::cuda::PB_PATH
