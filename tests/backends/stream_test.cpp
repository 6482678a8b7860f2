// Lending the GPU backend the host's streams and buffers. These need the CUDA runtime's header, so a build without CUDA
// has none of them.
#include <pullback/config.h>
#if PB_WITH_CUDA

#include <cuda_runtime_api.h>
#include <pullback/pullback.h>

#include <thread>

#include "testing.h"

using namespace pb;

namespace {

constexpr TensorOptions on_gpu{.device = Device::cuda};

struct HostStream : Pinned {
  HostStream() { REQUIRE(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking) == cudaSuccess); }
  ~HostStream() { cudaStreamDestroy(handle); }
  Stream handle = nullptr;
};

/// Holds a stream back, so that work on other streams would overtake it if nothing kept the order.
void delay(Stream stream) {
  const auto sleep = [](void* /*unused*/) { std::this_thread::sleep_for(std::chrono::milliseconds(30)); };
  REQUIRE(cudaLaunchHostFunc(stream, sleep, nullptr) == cudaSuccess);
}

/// Loading a kernel or growing a cache waits for the GPU, which would hide a missing dependency; so run twice.
template <class F>
void cold_then_warm(const F& f) {
  f(1.0);
  f(2.0);
}

}  // namespace

GPU_TEST_CASE("work on a lent stream follows earlier work, and later work follows it") {
  cold_then_warm([](double value) {
    const Tensor x = zeros({1000}, on_gpu);
    delay(current_stream());
    fill(x, value);
    Tensor y;
    {
      const HostStream lent;
      const StreamScope scope(lent.handle);
      CHECK(current_stream() == lent.handle);
      const Tensor doubled = x * 2;
      delay(lent.handle);
      y = doubled + 1;
    }
    CHECK(sum(y).item() == 1000 * (2 * value + 1));
  });
}

GPU_TEST_CASE("a tensor freed while another stream still uses it is not overwritten early") {
  const HostStream lent;
  cold_then_warm([&](double value) {
    Tensor x = full({1 << 20}, value, on_gpu);
    const void* address = x.address();
    const StreamScope scope(lent.handle);
    delay(lent.handle);
    const Tensor copy = clone(x);
    x = {};
    std::jthread([&] {  // this thread is on the library's stream
      const Tensor next = full({1 << 20}, -1, on_gpu);
      if (backend(Device::cuda).allocator()->cached_bytes() > 0) CHECK(next.address() == address);
    })
        .join();
    CHECK(mean(copy).item() == value);
  });
}

GPU_TEST_CASE("the host's device buffer is used in place, in the order of its stream") {
  const HostStream lent;
  void* buffer = nullptr;
  REQUIRE(cudaMalloc(&buffer, 4 * sizeof(int)) == cudaSuccess);
  const Tensor x = borrow(buffer, {4}, {DType::int32, Device::cuda}, std::shared_ptr<void>(buffer, cudaFree));
  cold_then_warm([&](double value) {
    const StreamScope scope(lent.handle);
    delay(lent.handle);
    REQUIRE(cudaMemsetAsync(buffer, static_cast<int>(value), 4 * sizeof(int), lent.handle) == cudaSuccess);
    assign(x, x + 1);
    int first = 0;
    REQUIRE(cudaMemcpyAsync(&first, buffer, sizeof first, cudaMemcpyDeviceToHost, lent.handle) == cudaSuccess);
    REQUIRE(cudaStreamSynchronize(lent.handle) == cudaSuccess);
    CHECK(first == 0x01010101 * value + 1);
  });

  std::vector<float> pageable(4);
  CHECK_ERROR(borrow(pageable, {4}, Device::cuda), "borrow", "not in memory that cuda can reach");
}

GPU_TEST_CASE("the owner of a borrowed buffer is kept until the GPU is done with it") {
  const Tensor buffer = ones({8}, on_gpu);
  cold_then_warm([&](double /*value*/) {
    cudaError_t when_dropped = cudaErrorUnknown;
    delay(current_stream());
    clone(borrow(buffer.address(), {8}, on_gpu,
                 {&when_dropped, [](cudaError_t* status) { *status = cudaStreamQuery(current_stream()); }}));
    CHECK(when_dropped == cudaSuccess);
  });
}

GPU_TEST_CASE("any number of streams can be lent in turn, the default one too") {
  Tensor total = zeros({}, on_gpu);
  for (int i = 0; i < 200; ++i) {
    const HostStream lent;
    const StreamScope outer(lent.handle), inner(i % 2 == 0 ? nullptr : lent.handle);
    total = total + 1;
  }
  CHECK(total.item() == 200);
}

GPU_TEST_CASE("a stream that the host is capturing cannot be lent, and its capture survives") {
  const HostStream lent;
  synchronize(Device::cuda);
  cudaGraph_t graph = nullptr;
  REQUIRE(cudaStreamBeginCapture(lent.handle, cudaStreamCaptureModeGlobal) == cudaSuccess);
  CHECK_ERROR(StreamScope(lent.handle), "StreamScope", "being captured");
  CHECK(cudaStreamEndCapture(lent.handle, &graph) == cudaSuccess);
  cudaGraphDestroy(graph);
}

GPU_TEST_CASE("the memory limit covers the cache") {
  constexpr Index mib = 1 << 20;
  const auto cached = [] { return backend(Device::cuda).allocator()->cached_bytes(); };
  const Index before = memory_stats(Device::cuda).live;
  set_memory_limit(Device::cuda, before + 100 * mib);
  for (const Index size : {40 * mib, 50 * mib, 90 * mib}) {
    const Tensor x = empty({size}, {DType::uint8, Device::cuda});
    CHECK(size + cached() <= 100 * mib);
  }
  set_memory_limit(Device::cuda, 0);
  release_cached_memory(Device::cuda);
  CHECK(cached() < 10 * mib);
}

#endif
