// Hopper's half of product.cuh. One warpgroup fetches. The other two take alternate tiles (ping-pong): while one keeps
// the tensor cores busy, the other runs its epilogue.
//
// Where the copy engine fetches both operands, two blocks form a cluster on tiles side by side. Each fetches half of a
// for both (multicast), without which L2 could not feed the tensor cores.
#pragma once

#include <pullback/backends/cuda/gemm/product_epilogue.cuh>
#include <pullback/backends/cuda/kit/overlap.cuh>
#include <pullback/backends/cuda/kit/ring_sm90.cuh>

namespace pb::cuda::sm90 {

template <class Problem>
class Product {
  using A = decltype(Problem::a);
  using B = decltype(Problem::b);
  static constexpr int rows = tile_rows<Problem>, cols = Problem::tile_cols, strips = rows / 64;
  using Rounded = Tile<rows, cols>;
  static constexpr int rounded_bytes = Writes<Problem> ? sizeof(Rounded) : 0;
  static constexpr int stages =
      std::min<int>(8, (ptx::hopper_shared_bytes - 1024 - rounded_bytes) / sizeof(Stage<Problem>));

 public:
  static constexpr int blocks = Gathers<Problem> ? 1 : 2, threads = 3 * group_threads;
  using Tiles = Schedule<rows, blocks * cols>;

  struct Memory {
    Stage<Problem> at[stages];
    alignas(1024) unsigned char rounded[std::max(rounded_bytes, 1)];
    Barrier full[stages], empty[stages];
    Barrier multiplied[2], written[2];  ///< By each warpgroup, for the other.
  };

  __device__ __forceinline__ static void run(const Problem& problem) {
    Memory& memory = ptx::shared_memory<Memory>();
    if (threadIdx.x == 0) {
      for (int i = 0; i < stages; ++i) {
        memory.full[i].init((Gathers<Problem> ? group_threads : 0) + (copied_bytes > 0 ? 1 : 0));
        memory.empty[i].init(group_warps * blocks);
      }
      for (int i = 0; i < 2; ++i) memory.multiplied[i].init(group_threads), memory.written[i].init(group_threads);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    if constexpr (blocks > 1)
      asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    await_previous();
    admit_next();

    const int group = group_index();
    if (group < 2) {
      if constexpr (!Gathers<Problem>) take_registers<240>();
      multiply(problem, memory, group);
    } else {
      if constexpr (!Gathers<Problem>) give_up_registers<24>();
      if (Gathers<Problem> || (warp_index() % group_warps == 0 && elect_lane())) fetch(problem, memory);
    }
  }

 private:
  static constexpr int copied_bytes = ((Gathered<A> ? 0 : rows) + (Gathered<B> ? 0 : cols)) * 2 * step_depth;

  __device__ static int rank() { return static_cast<int>(blockIdx.x % blocks); }

  template <class F>
  __device__ __forceinline__ static void for_own_tiles(const Problem& problem, F f) {
    const Tiles tiles(problem.extent());
#pragma unroll 1
    for (int index = blockIdx.x / blocks; index < tiles.count(); index += gridDim.x / blocks) {
      Work work = tiles[index];
      work.col += rank() * cols;
      f(work);
    }
  }

  /// A place in the ring of stages.
  struct Turn {
    unsigned stage = 0, phase = 0;

    __device__ void advance() {
      if (++stage == stages) stage = 0, phase ^= 1;
    }
    __device__ void skip(unsigned steps) { phase ^= (stage + steps) / stages % 2, stage = (stage + steps) % stages; }
  };

  /// The counterpart of `Gatherer` for the copy engine. If `Shared`, this block fetches every other part, for both.
  template <class Operand, int Lines, bool Shared>
  struct Copier {
    const Operand& operand;
    int first, batch;

    __device__ __forceinline__ void load(Slab<Operand, Lines>& to, int step, Barrier& done) const {
#pragma unroll
      for (int i = 0; i < Lines; i += Shared ? 128 : 64) {
        const int offset = (Shared ? 64 * ((rank() ^ step) & 1) : 0) + i, k = step * step_depth;
        if (offset >= Lines) break;
        const auto [map, line] = operand.source(first + offset);
        const int row = Operand::transposed ? k : line, col = Operand::transposed ? line : k;
        void* place = reinterpret_cast<char*>(&to) + offset * 2 * step_depth;
        if constexpr (Shared) {
          asm volatile(
              "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
              "[%0], [%1, {%2, %3, 0, 0, %4}], [%5], %6;" ::"r"(ptx::shared_address(place)),
              "l"(&map), "r"(col), "r"(row), "r"(batch), "r"(done.address()), "h"(std::uint16_t{3})
              : "memory");
        } else {
          load_box(place, map, {batch, row, 0}, col, done);
        }
      }
    }
  };

  template <int Lines, bool Shared, class Operand>
  __device__ __forceinline__ static auto fetcher(const Operand& operand, int first, int batch) {
    if constexpr (Gathered<Operand>) {
      return Gatherer<Operand, Lines>(operand, first, batch);
    } else {
      return Copier<Operand, Lines, Shared>{operand, first, batch};
    }
  }

  __device__ __forceinline__ static void fetch(const Problem& problem, Memory& memory) {
    Turn turn;
    for_own_tiles(problem, [&](const Work& work) {
      const auto a = fetcher<rows, (blocks > 1)>(problem.a, work.row, work.batch);
      const auto b = fetcher<cols, false>(problem.b, work.col, work.batch);
#pragma unroll 1
      for (int step = work.first_step; step < work.end_step; ++step, turn.advance()) {
        Stage<Problem>& to = memory.at[turn.stage];
        Barrier& full = memory.full[turn.stage];
        memory.empty[turn.stage].wait(turn.phase ^ 1);
        const auto copy = [&] {
          full.arrive_expecting(copied_bytes);
          if constexpr (!Gathered<A>) a.load(to.a, step, full);
          if constexpr (!Gathered<B>) b.load(to.b, step, full);
        };
        if constexpr (Gathers<Problem>) {
          if constexpr (copied_bytes > 0) on_one_lane<group_threads>(copy);
          if constexpr (Gathered<A>) a.load(to.a, step);
          if constexpr (Gathered<B>) b.load(to.b, step);
          asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full.address()) : "memory");
        } else {
          copy();
        }
      }
    });
    // The block must outlast its copies, and the other block's arrivals at its barriers.
    for (int i = 0; i < stages; ++i, turn.advance()) memory.empty[turn.stage].wait(turn.phase ^ 1);
  }

  /// If `used`, this warp has finished with a stage, and tells each block that fills it.
  __device__ __forceinline__ static void release(Barrier& empty, bool used) {
    const unsigned lane = used ? threadIdx.x % 32 : blocks;
    if constexpr (blocks > 1) {
      asm volatile(
          "{ .reg .pred p; .reg .u32 there; setp.lt.u32 p, %1, 2; mapa.shared::cluster.u32 there, %0, %2;"
          "  @p mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(empty.address()),
          "r"(lane), "r"(threadIdx.x % 2)
          : "memory");
    } else {
      asm volatile(
          "{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(empty.address()),
          "r"(lane)
          : "memory");
    }
  }

  using Sums = WarpTile<16, cols>[strips];  ///< A warp has 16 of each 64 rows.

  /// Starts the products of a stage's depths from 16 `First` to 16 `End`.
  template <int First, int End>
  __device__ __forceinline__ static void start(Sums& sums, const Stage<Problem>& from) {
#pragma unroll
    for (int i = First * strips; i < End * strips; ++i) {
      const auto a = from.a.matrix().template rows<64>(i % strips * 64);
      detail::issue<true>(sums[i % strips], a, from.b.matrix(), i / strips);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  __device__ __forceinline__ static void pin(Sums& sums) {
#pragma unroll
    for (int i = 0; i < strips; ++i) detail::pin(sums[i]);
  }

  __device__ __forceinline__ static void multiply(const Problem& problem, Memory& memory, int group) {
    Turn turn;
    unsigned count = 0;
    const int first = warp_index() % group_warps * 16;
    for_own_tiles(problem, [&](const Work& work) {
      const int steps = ::max(work.end_step - work.first_step, 0);
      const unsigned tile = count++, others_last = (tile + 1) / 2 - 1;
      if (tile % 2 != group) return turn.skip(steps);
      Sums sums;
      pin(sums);
      memory.multiplied[1 - group].wait(others_last);
      unsigned last = 0;
#pragma unroll 1
      for (int step = 0; step < steps; ++step, turn.advance()) {
        memory.full[turn.stage].wait(turn.phase);
        if (step == steps - 1) memory.multiplied[group].arrive();  // early, since the other takes a while to wake
        if constexpr (Gathers<Problem>) publish_stores();
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        // Starting a product waits for room in the queue, so the stage before is released in the middle of this one.
        start<0, 2>(sums, memory.at[turn.stage]);
        finish<1>();
        release(memory.empty[last], step > 0);
        start<2, step_depth / 16>(sums, memory.at[turn.stage]);
        last = turn.stage;
      }
      if (steps == 0) memory.multiplied[group].arrive();
      finish<0>();
      pin(sums);
      release(memory.empty[last], steps > 0);

      auto& rounded_sums = reinterpret_cast<Rounded&>(memory.rounded);
#pragma unroll
      for (int i = 0; i < strips; ++i) {
        use_sums(problem, sums[i], work, work.row + 64 * i + first);
        if (Writes<Problem> && i == 0) memory.written[1 - group].wait(others_last);
        if constexpr (Writes<Problem>) store(rounded_sums, 64 * i + first, rounded(sums[i]));
      }
      if constexpr (Writes<Problem>) {
        sync_group();
        Writer<Problem>::write(problem, work, rounded_sums);
        memory.written[group].arrive();
      }
    });
  }
};

template <class Problem>
__global__ void __launch_bounds__(Product<Problem>::threads, 1) product(const __grid_constant__ Problem problem) {
  Product<Problem>::run(problem);
}

/// The columns that one worker, a block or a cluster, takes at a time; and the number of workers.
template <class Problem>
inline constexpr int worker_cols = Product<Problem>::blocks * Problem::tile_cols;
template <class Problem>
int worker_count() {
  return sm_count() / Product<Problem>::blocks;
}

/// `most` is the largest extent that the device may give.
template <class Problem>
void launch_product(Stream stream, Problem problem, Extent most) {
  using P = Product<Problem>;
  const int workers = std::min(typename P::Tiles(most).count(), worker_count<Problem>());
  if (workers == 0) return;
  const auto* kernel = reinterpret_cast<const void*>(product<Problem>);
  constexpr int bytes = sizeof(typename P::Memory);
  allow_shared_memory(kernel, bytes);
  cudaLaunchAttribute options[] = {{cudaLaunchAttributeProgrammaticStreamSerialization},
                                   {cudaLaunchAttributeClusterDimension}};
  options[0].val.programmaticStreamSerializationAllowed = 1;
  options[1].val.clusterDim = {P::blocks, 1, 1};
  const cudaLaunchConfig_t config{dim3(workers * P::blocks), dim3(P::threads), bytes, stream, options, P::blocks};
  void* argument = &problem;
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launching a kernel");
}

template <class Problem>
void launch_product(Stream stream, const Problem& problem) {
  launch_product(stream, problem, problem.extent());
}

}  // namespace pb::cuda::sm90
