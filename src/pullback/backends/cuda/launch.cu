#include <pullback/backends/cuda/launch.cuh>

namespace pb::cuda {

void launch_untyped(const void* kernel, Grid grid, Stream stream, void** arguments) {
  if (grid.blocks == 0) return;
  require(grid.blocks <= INT32_MAX, "a kernel needs ", grid.blocks, " blocks, more than a grid holds");
  // The default limit is 48 KiB, but static memory counts towards it too.
  if (grid.shared_bytes > 0) allow_shared_memory(kernel, grid.shared_bytes);
  check(cudaLaunchKernel(kernel, dim3(grid.blocks), dim3(grid.threads), arguments, grid.shared_bytes, stream),
        "launching a kernel");
}

}  // namespace pb::cuda
