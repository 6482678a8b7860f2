// What the GPU backend assumes of CUDA and cuBLASLt.
#include <pullback/config.h>
#include <pullback/core/capability.h>
#include <pullback/pullback.h>

#include "testing.h"

#if PB_WITH_CUDA
#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/runtime.h>

#include <thread>
#endif

using namespace pb;

TEST_CASE("Hopper's kernels are for sm_90 alone") {
  CHECK(detail::best_path(90) == KernelPath::sm90);
  for (const int other : {80, 86, 89, 100, 103, 120, 121}) CHECK(detail::best_path(other) == KernelPath::sm80);
}

#if PB_WITH_CUDA

namespace {

int gpu_count() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

/// Integers from -2 to 2, whose short sums are exact in bf16.
Tensor small_integers(const Shape& shape, DType dtype) {
  return to(to(uniform(shape, {.device = Device::cuda}, -2.9, 2.9), DType::int32), dtype);
}

Tensor on_host(const Tensor& x) { return x.copy({DType::fp32, Device::cpu}); }

}  // namespace

TEST_CASE("an error of CUDA's says what was being done, and what is left to do") {
  CHECK_ERROR(cuda::check(cudaErrorIllegalAddress, "copying"), "while copying", "cannot use the GPU again");
  CHECK_ERROR(cuda::check(cudaErrorNoKernelImageForDevice, "launching a kernel"), "CMAKE_CUDA_ARCHITECTURES");
  CHECK_ERROR(cuda::check(cudaErrorInitializationError, "copying"), "fork");
  CHECK_THROWS_AS(cuda::check(cudaErrorMemoryAllocation, "pinning host memory"), OutOfMemory);
}

TEST_CASE("a thread that is on another GPU is refused" * doctest::skip(!has_cuda() || gpu_count() < 2)) {
  const Tensor x = ones({4}, {.device = Device::cuda});
  std::jthread([&] {
    REQUIRE(cudaSetDevice(1) == cudaSuccess);
    CHECK_ERROR(x + 1, "current GPU is cuda:1", "uses cuda:0");
    CHECK_ERROR(empty({1 << 30}, x.options()), "current GPU is cuda:1");
  }).join();
  CHECK(sum(x + 1).item() == 8);
}

GPU_TEST_CASE("the algorithm for an aligned bias is not reused for a misaligned one") {
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Tensor a = small_integers({256, 32}, dtype), b = small_integers({32, 384}, dtype);
    const Tensor biases = small_integers({400}, dtype), c = empty({256, 384}, a.options());
    for (const Index offset : {0, 8, 2, 1}) {
      const Tensor bias = biases.narrowed(0, offset, 384);
      cuda::gemm(current_stream(), c, a, b, {.bias = bias});
      CHECK(testing::relative_error(c, matmul(on_host(a), on_host(b)) + on_host(bias)) == 0);
    }
  }
}

GPU_TEST_CASE("a product may have more tiles of rows than a grid's second axis holds") {
  constexpr Index rows = (3 << 18) + 1;
  for (const DType dtype : {DType::fp32, DType::bf16}) {
    const Tensor b = small_integers({10, 10}, dtype), bias = small_integers({10}, dtype);
    for (const Tensor& a : {small_integers({rows, 10}, dtype), small_integers({10, rows}, dtype).transposed()}) {
      const Tensor c = full({rows, 10}, 99, a.options());
      cuda::gemm(current_stream(), c, a, b, {.bias = bias});
      CHECK(testing::relative_error(c, matmul(on_host(a), on_host(b)) + on_host(bias)) == 0);
    }
  }
}

#endif
