// Kernels that start before the one ahead of them in the stream has ended: programmatic dependent launch. It takes
// code compiled for sm_90 or later. Elsewhere the kernels simply run in turn.
//
// Such a kernel must not read through `__restrict__` pointers, since the compiler may move those loads above the wait.
#pragma once

#include <pullback/backends/cuda/launch.cuh>

namespace pb::cuda {

/// Waits until the kernel ahead has ended. Some thread must call it, or the kernel behind could overtake that one.
__device__ inline void await_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Once every block has called this or ended, the kernel behind may start.
__device__ inline void admit_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// `launch`, for a kernel that calls `await_previous`. Each file has its own copy, as it has its own architectures.
template <class Parameters>
static void launch_early(void (*kernel)(Parameters), Grid grid, Stream stream, Parameters parameters) {
  static const bool waits = [&] {
    cudaFuncAttributes compiled{};
    check(cudaFuncGetAttributes(&compiled, reinterpret_cast<const void*>(kernel)), "loading a kernel");
    return compiled.ptxVersion >= 90;
  }();
  if (!waits || grid.blocks == 0 || grid.blocks > INT32_MAX) return launch(kernel, grid, stream, parameters);
  const auto* entry = reinterpret_cast<const void*>(kernel);
  if (grid.shared_bytes > 0) allow_shared_memory(entry, grid.shared_bytes);
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{
      dim3(grid.blocks), dim3(grid.threads), std::size_t(grid.shared_bytes), stream, &early, 1};
  void* pointer = &parameters;
  check(cudaLaunchKernelExC(&config, entry, &pointer), "launching a kernel");
}

}  // namespace pb::cuda
