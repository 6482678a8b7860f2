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

/// The part of `launch` that is the same for all kernels.
void launch_untyped(const void* kernel, Grid grid, Stream stream, void** arguments);

/// Does nothing for an empty grid, and throws if the launch fails.
template <class... Parameters>
void launch(void (*kernel)(Parameters...), Grid grid, Stream stream, std::type_identity_t<Parameters>... arguments) {
  void* pointers[] = {&arguments...};
  launch_untyped(reinterpret_cast<const void*>(kernel), grid, stream, pointers);
}

}  // namespace pb::cuda
