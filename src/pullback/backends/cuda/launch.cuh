// Launching kernels.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/tensor.h>

namespace pb::cuda {

/// Calls `f.operator()<T>()` with float or BFloat16.
template <class F>
void with_float(DType dtype, const F& f) {
  with_type<float, BFloat16>(dtype, f);
}

/// Grids have one axis, since the other two stop at 65,535.
struct Grid {
  Index blocks = 1;
  int threads = 256;
  int shared_bytes = 0;
};

/// One thread for each of `count` items; see `thread_index`.
inline Grid per_item(Index count, int threads = 256) { return {ceil_div(count, threads), threads}; }

__device__ inline Index thread_index() { return Index{blockIdx.x} * blockDim.x + threadIdx.x; }

/// Does nothing for an empty grid, and throws if the launch fails.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), Grid grid, Stream stream, std::type_identity_t<Parameters>... arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT32_MAX, "a kernel needs ", grid.blocks, " blocks, more than a grid holds");
  const auto* entry = reinterpret_cast<const void*>(kernel);
  // The default limit is 48 KiB, but static memory counts towards it too.
  if (grid.shared_bytes > 0) allow_shared_memory(entry, grid.shared_bytes);
  void* pointers[] = {&arguments...};
  check(cudaLaunchKernel(entry, dim3(grid.blocks), dim3(grid.threads), pointers, grid.shared_bytes, stream),
        "launching a kernel");
}

}  // namespace pb::cuda
