// Loads that run ahead of a memory-bound kernel's arithmetic, and take no registers while they are in flight.
#pragma once

#include <pullback/backends/cuda/kit/ptx.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {

/// Shared memory in which each thread has `Slots` packs of its own, so it needs no barrier: a thread fetches, commits
/// and waits as for any `cp.async`. A slot that has been read may be fetched into at once.
template <class T, int N, int Slots, int Threads>
class Staging {
 public:
  /// Unless `valid`, it reads nothing, and the slot gets zeros.
  __device__ void fetch(int slot, const T* from, bool valid = true) {
    constexpr int bytes = sizeof(Pack<T, N>);
    Pack<T, N>& to = packs_[slot][threadIdx.x];
    if constexpr (bytes == 16) {
      ptx::copy_async(&to, from, valid);
    } else if constexpr (bytes >= 4) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(ptx::shared_address(&to)), "l"(from),
                   "n"(bytes), "r"(valid ? bytes : 0)
                   : "memory");
    } else {
      to = valid ? Pack<T, N>::load(from) : Pack<T, N>{};  // cp.async has no size below 4 bytes
    }
  }

  __device__ Pack<T, N> operator[](int slot) const { return packs_[slot][threadIdx.x]; }

 private:
  Pack<T, N> packs_[Slots][Threads];
};

}  // namespace pb::cuda
