// Launching kernels. This file is compiled for Hopper alone.
#include <pullback/core/graph.h>

#include <pullback/backends/cuda/kit/overlap.cuh>

#include "testing.h"

#define SM90_TEST_CASE(name)                   \
  TEST_CASE(name* doctest::test_suite("gpu") * \
            doctest::skip(!pb::has_cuda() || pb::backend(pb::Device::cuda).info().capability != 90))

namespace pb::cuda {
namespace {

/// Lets the next kernel in at once and then dawdles, so that one which did not wait would read the old count.
__global__ void count_slowly(int* count) {
  admit_next();
  await_previous();
  const int before = *count;
  __nanosleep(200'000);
  *count = before + 1;
}

SM90_TEST_CASE("a launch that fails is an error, and the next one works") {
  const Buffer count = zeros({}, {DType::int32, Device::cuda});
  for (const auto start : {launch<int*>, launch_early<int*>}) {
    const auto run = [&](Grid grid) { start(count_slowly, grid, current_stream(), count.data<int>()); };
    CHECK_ERROR(run({1, 2048}), "CUDA failed while launching a kernel");
    CHECK_ERROR(run({1, 1, 1 << 20}), "CUDA failed while reserving shared memory");
    CHECK_ERROR(run({(Index{1} << 32) + 1, 1}), "4294967297 blocks");
    CHECK(cudaPeekAtLastError() == cudaSuccess);
    run({0, 1});
    run({1, 1});
  }
  CHECK(count.item() == 2);
}

SM90_TEST_CASE("kernels that start early keep their order, in a graph and on the default stream too") {
  const Buffer count = zeros({}, {DType::int32, Device::cuda});
  const auto count_ten = [&] {
    for (int i = 0; i < 10; ++i) launch_early(count_slowly, {1, 1}, current_stream(), count.data<int>());
  };
  count_ten();
  const Graph graph(count_ten);
  graph.replay();
  graph.replay();
  {
    const StreamScope scope(nullptr);
    count_ten();
  }
  CHECK(count.item() == 40);
}

}  // namespace
}  // namespace pb::cuda
