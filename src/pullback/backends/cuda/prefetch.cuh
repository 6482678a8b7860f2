#pragma once

namespace pb::cuda {

/// Starts to bring a line into L2. It keeps memory busy while a kernel computes, and takes no registers.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

}  // namespace pb::cuda
