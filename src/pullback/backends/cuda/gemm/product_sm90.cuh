// Hopper's half of product.cuh. Two warpgroups multiply 64 rows each, round their sums into shared memory, and go on to
// the next tile. In a third, three warps write the results and one drives the copy engine. A fourth gathers, if need
// be; it leaves each thread 128 registers, which are too few for a product of 256 columns.
//
// Where the copy engine fetches both operands, two blocks form a cluster on tiles above one another. Each fetches half
// of b for both (multicast), without which L2 could not feed the tensor cores.
#pragma once

#include <pullback/backends/cuda/gemm/product_epilogue.cuh>
#include <pullback/backends/cuda/kit/overlap.cuh>
#include <pullback/backends/cuda/kit/ring_sm90.cuh>

namespace pb::cuda::sm90 {

template <class Problem>
class Product {
  using A = decltype(Problem::a);
  using B = decltype(Problem::b);
  static constexpr int cols = Problem::tile_cols;
  static constexpr bool gathers = Gathered<A> || Gathered<B>;
  static constexpr int knobs = [] { if constexpr (requires { Problem::knobs; }) return Problem::knobs; else return 0; }();
  static constexpr int buffers = Writes<Problem> ? 2 : 0;
  static constexpr int writers = group_threads - 32;
  using Rounded = Tile<64, cols>;
  static constexpr int stages =
      std::min<int>(8, (ptx::hopper_shared_bytes - 1024 - buffers * sizeof(Rounded)) / sizeof(Stage<Problem>));

 public:
  static constexpr int blocks = gathers || cols == 64 ? 1 : 2, threads = (gathers ? 4 : 3) * group_threads;
  static_assert(!gathers || cols <= 128);
  using Tiles = Schedule<blocks * tile_rows, cols>;

  struct Memory {
    Stage<Problem> at[stages];
    alignas(1024) unsigned char rounded[buffers > 0 ? buffers * sizeof(Rounded) : 1];
    Barrier full[stages], empty[stages], stored[2], taken[2];
  };

  __device__ __forceinline__ static void run(const Problem& problem) {
    Memory& memory = ptx::shared_memory<Memory>();
    if (threadIdx.x == 0) {
      for (int i = 0; i < stages; ++i) {
        memory.full[i].init((gathers ? group_threads : 0) + (copied_bytes > 0 ? 1 : 0));
        memory.empty[i].init(2 * group_warps * blocks);
      }
      for (int i = 0; i < 2; ++i) memory.stored[i].init(group_threads), memory.taken[i].init(writers);
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncthreads();
    if constexpr (blocks > 1) asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
    await_previous();
    admit_next();

    constexpr int for_sums = requires { &Problem::read; } ? 160 : 184;
    const int group = group_index();
    if (group < 2) {
      set_registers<for_sums>();
      multiply(problem, memory, group);
    } else if (gathers && group == 3) {
      if constexpr (gathers) fetch<true>(problem, memory);
    } else {
      set_registers<3 * even_share - 2 * for_sums>();
      if (warp_index() % group_warps < writers / 32) {
        if constexpr (Writes<Problem>) write(problem, memory);
      } else if (copied_bytes > 0 && elect_lane()) {
        fetch<false>(problem, memory);
      }
    }
  }

 private:
  static constexpr int copied_bytes = ((Gathered<A> ? 0 : tile_rows) + (Gathered<B> ? 0 : cols)) * 2 * step_depth;

  /// With wide tiles, the part of the epilogue that holds more needs some of the other's registers.
  static constexpr int even_share = 168;
  template <int Count>
  __device__ static void set_registers() {
    if constexpr (cols == 256 && Writes<Problem>) Count < even_share ? give_up_registers<Count>() : take_registers<Count>();
  }

  __device__ static int rank() { return static_cast<int>(blockIdx.x % blocks); }

  template <class F>
  __device__ __forceinline__ static void for_own_tiles(const Problem& problem, F f) {
    const Tiles tiles(problem.extent());
#pragma unroll 1
    for (int index = blockIdx.x / blocks; index < tiles.count(); index += gridDim.x / blocks) {
      Work work = tiles[index];
      work.row += rank() * tile_rows;
      f(work);
    }
  }

  /// A place in the ring of stages.
  struct Turn {
    int stage = 0;
    unsigned phase = 0;

    __device__ void advance() {
      if (++stage == stages) stage = 0, phase ^= 1;
    }
  };

  /// The counterpart of `Gatherer` for the copy engine. If `Shared`, this block fetches its half for both.
  template <class Operand, int Lines, bool Shared>
  struct Copier {
    const Operand& operand;
    int first, batch;

    __device__ __forceinline__ void load(Slab<Operand, Lines>& to, int step, Barrier& done) const {
      constexpr int own = Shared ? Lines / 2 : Lines;
#pragma unroll
      for (int i = 0; i < own; i += 64) {
        const int offset = (Shared ? rank() * own : 0) + i, k = step * step_depth;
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

  /// The operands that are gathered, or the others.
  template <bool Gathers>
  __device__ __forceinline__ static void fetch(const Problem& problem, Memory& memory) {
    Turn turn;
    for_own_tiles(problem, [&](const Work& work) {
      const auto a = fetcher<tile_rows, false>(problem.a, work.row, work.batch);
      const auto b = fetcher<cols, (blocks > 1)>(problem.b, work.col, work.batch);
#pragma unroll 1
      for (int step = work.first_step; step < work.end_step; ++step, turn.advance()) {
        Stage<Problem>& to = memory.at[turn.stage];
        Barrier& full = memory.full[turn.stage];
        memory.empty[turn.stage].wait(turn.phase ^ 1);
        if constexpr (Gathers) {
          if constexpr (Gathered<A>) a.load(to.a, step);
          if constexpr (Gathered<B>) b.load(to.b, step);
          asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full.address()) : "memory");
        } else {
          full.arrive_expecting(copied_bytes);
          if constexpr (!Gathered<A>) a.load(to.a, step, full);
          if constexpr (!Gathered<B>) b.load(to.b, step, full);
        }
      }
    });
    // The block must outlast its copies, and the other block's arrivals at its barriers.
    for (int i = 0; i < stages; ++i, turn.advance()) memory.empty[turn.stage].wait(turn.phase ^ 1);
  }

  /// This warp has finished with a stage, and tells each block that fills it.
  __device__ __forceinline__ static void release(Barrier& empty) {
    if constexpr (blocks > 1) {
      asm volatile(
          "{ .reg .pred p; .reg .u32 there; setp.lt.u32 p, %1, 2; @p mapa.shared::cluster.u32 there, %0, %1;"
          "  @p mbarrier.arrive.shared::cluster.b64 _, [there]; }" ::"r"(empty.address()),
          "r"(threadIdx.x % 32)
          : "memory");
    } else {
      asm volatile("{ .reg .pred p; setp.eq.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
                       empty.address()),
                   "r"(threadIdx.x % 32)
                   : "memory");
    }
  }

  __device__ static Rounded* rounded_rows(Memory& memory) { return reinterpret_cast<Rounded*>(memory.rounded); }

  __device__ __forceinline__ static void multiply(const Problem& problem, Memory& memory, int half) {
    Turn turn;
    unsigned tile = 0;
    const int first = warp_index() % group_warps * 16;
    for_own_tiles(problem, [&](const Work& work) {
      WarpTile<16, cols> sums;
      accumulate(problem, sums, work, work.row + 64 * half + first, [&] {
        // While a warpgroup waits for its step, the other's keeps the tensor cores busy.
        const auto take_step = [&](bool is_first) {
          const Stage<Problem>& from = memory.at[turn.stage];
          memory.full[turn.stage].wait(turn.phase);
          if constexpr (gathers) publish_stores();
          const auto a = from.a.matrix().template rows<64>(64 * half);
          const auto b = from.b.matrix().transposed();
          is_first ? start_product(sums, a, b) : start_adding(sums, a, b);
          finish<0>(sums);
          release(memory.empty[turn.stage]);
          turn.advance();
        };
        constexpr bool peel = !(knobs & 1);
        if (peel && work.first_step < work.end_step) {
          take_step(true);
        } else {
          sums = {};
        }
#pragma unroll 1
        for (int step = work.first_step + peel; step < work.end_step; ++step) take_step(false);
      });
      if constexpr (Writes<Problem>) {
        memory.taken[half].wait(tile++ - 1);
        store(rounded_rows(memory)[half], first, rounded(sums));
        memory.stored[half].arrive();
      }
    });
  }

  __device__ __forceinline__ static void write(const Problem& problem, Memory& memory) {
    unsigned tile = 0;
    for_own_tiles(problem, [&](const Work& work) {
      Writer<Problem, writers>::prefetch(problem, work);
      Writer<Problem, writers>::write(
          problem, work, rounded_rows(memory), [&](int half) { memory.stored[half].wait(tile); },
          [&](int half) { memory.taken[half].arrive(); }, knobs / 4);
      ++tile;
    });
  }
};

template <class Problem>
__global__ void __launch_bounds__(Product<Problem>::threads, 1) product(const __grid_constant__ Problem problem) {
  Product<Problem>::run(problem);
}

/// The rows that one worker, a block or a cluster, takes at a time; and the number of workers.
template <class Problem>
inline constexpr int worker_rows = Product<Problem>::blocks * tile_rows;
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
