// The portable half of product.cuh. Four warps of 32 rows fetch a step while they multiply the one before. Two such
// blocks share a multiprocessor where its memory allows, so one's epilogue runs under the other's products.
#pragma once

#include <pullback/backends/cuda/gemm/product_epilogue.cuh>
#include <pullback/backends/cuda/launch.cuh>

namespace pb::cuda::sm80 {

/// The columns that one worker takes at a time, and the number of workers.
template <class Problem>
inline constexpr int worker_cols = Problem::tile_cols;
template <class Problem>
int worker_count() {
  return 2 * sm_count();
}

template <class Problem>
union ProductMemory {
  Stage<Problem> stages[2];
  typename Writer<Problem>::Rounded rounded;
};

template <class Problem>
__global__ void __launch_bounds__(group_threads, 2) product(const __grid_constant__ Problem problem) {
  constexpr int rows = tile_rows<Problem>, cols = Problem::tile_cols;
  auto& memory = ptx::shared_memory<ProductMemory<Problem>>();
  const Schedule<rows, cols> schedule(problem.extent());
  const int warp = warp_index();
  for (int index = blockIdx.x; index < schedule.count(); index += gridDim.x) {
    const Work work = schedule[index];
    WarpTile<32, cols> sums;
    const Gatherer<decltype(Problem::a), rows> a(problem.a, work.row, work.batch);
    const Gatherer<decltype(Problem::b), cols> b(problem.b, work.col, work.batch);
#pragma unroll 1
    for (int step = work.first_step - 1; step < work.end_step; ++step) {
      ptx::wait_for_copies();
      __syncthreads();
      Stage<Problem>&now = memory.stages[step & 1], &next = memory.stages[~step & 1];
      if (step + 1 < work.end_step) a.load(next.a, step + 1), b.load(next.b, step + 1);
      if (step >= work.first_step) start_adding(sums, now.a.matrix(), now.b.matrix().transposed());
    }
    use_sums(problem, sums, work, work.row + 32 * warp);
    if constexpr (Writes<Problem>) {
      __syncthreads();
#pragma unroll
      for (int i = 0; i < cols / 2; ++i) {
        const int r = i % 4, chunk = i / 4, lane = lane_index();
        void* to = memory.rounded.chunk_at(32 * warp + lane / 4, 0, 8 * r, chunk);
        static_cast<std::uint32_t*>(to)[lane % 4] = sums.pair(r, 2 * chunk);
      }
      __syncthreads();
      Writer<Problem>::write(problem, work, memory.rounded);
    }
  }
}

/// `most` is the largest extent that the device may give.
template <class Problem>
void launch_product(Stream stream, const Problem& problem, Extent most) {
  const int blocks = std::min(Schedule<tile_rows<Problem>, Problem::tile_cols>(most).count(), worker_count<Problem>());
  launch(product<Problem>, {blocks, group_threads, sizeof(ProductMemory<Problem>)}, stream, problem);
}

template <class Problem>
void launch_product(Stream stream, const Problem& problem) {
  launch_product(stream, problem, problem.extent());
}

}  // namespace pb::cuda::sm80
