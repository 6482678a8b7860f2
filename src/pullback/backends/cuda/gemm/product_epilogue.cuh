// From the sums of our own GEMM to memory.
#pragma once

#include <pullback/backends/cuda/gemm/product_operands.cuh>

namespace pb::cuda::PB_PATH {

using Eight = Pack<BFloat16>;

/// A matrix that an epilogue reads or writes. Its rows start on 16-byte boundaries, and hold a multiple of 8 elements.
/// Stores past its ends do nothing, and neither do any to an undefined tensor.
template <class T>
struct Output {
  // NOLINTNEXTLINE(google-explicit-constructor): so that a problem can list its tensors
  Output(const Tensor& matrix) {
    if (!matrix.defined()) return;
    data = static_cast<T*>(matrix.address()), stride = static_cast<int>(matrix.stride(0));
    rows = static_cast<int>(matrix.size(0)), cols = static_cast<int>(matrix.cols());
  }

  __device__ T* at(int row, int col) const { return data + col + Index{row} * stride; }
  /// The nearest pack that exists.
  __device__ const T* near(int row, int col) const { return at(::min(row, rows - 1), ::min(col, cols - 8)); }

  /// That pack. The compiler leaves the load where it stands, ahead of the stores that follow.
  __device__ Eight load(int row, int col) const {
    Eight values;
    asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(values.pairs[0]), "=r"(values.pairs[1]), "=r"(values.pairs[2]), "=r"(values.pairs[3])
                 : "l"(near(row, col)));
    return values;
  }

  /// With no branch, so that the compiler interleaves the arithmetic of several packs.
  __device__ void store(int row, int col, Eight values) const {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(at(row, col)),
        "r"(values.pairs[0]), "r"(values.pairs[1]), "r"(values.pairs[2]), "r"(values.pairs[3]),
        "r"(static_cast<unsigned>(row < rows && col < cols)));
  }

  /// Stores a warp's fp32 sums, or adds them to what is there.
  template <int Rows, int Cols>
  __device__ __forceinline__ void store(int row, int col, const WarpTile<Rows, Cols>& sums, bool add = false) const {
#pragma unroll
    for (int r = 0; r < sums.lane_rows; ++r) {
      float2* to = reinterpret_cast<float2*>(at(row + sums.row(r), col + sums.col(0)));
      const int room = row + sums.row(r) < rows ? cols - col : 0;
#pragma unroll
      for (int c = 0; c < sums.lane_cols; c += 2) {
        const float2 pair{sums.at[r][c], sums.at[r][c + 1]};
        if (4 * c >= room) continue;
        if (!add) {
          to[2 * c] = pair;
        } else {  // no other thread adds here, but an atomic does not wait for the old value
#ifdef PB_SM90
          atomicAdd(to + 2 * c, pair);
#else
          atomicAdd(&to[2 * c].x, pair.x), atomicAdd(&to[2 * c].y, pair.y);
#endif
        }
      }
    }
    __syncwarp();
  }

  T* data = nullptr;
  int stride = 0, rows = 0, cols = 0;
};

template <class Problem>
concept Writes = requires { &Problem::write; };

template <class Problem, class Sums, class Multiply>
__device__ __forceinline__ void accumulate(const Problem& problem, Sums& sums, const Work& work, int row,
                                           Multiply multiply) {
  if constexpr (requires { problem.accumulate(sums, work, row, multiply); }) {
    problem.accumulate(sums, work, row, multiply);
  } else {
    multiply();
  }
}

/// How the first `Threads` of a warpgroup hand a tile to `write`. It lies in shared memory as two halves of 64 rows, so
/// that a warp covers whole lines of global memory.
template <class Problem, int Threads>
class Writer {
 public:
  using Half = Tile<64, Problem::tile_cols>;

  __device__ static void prefetch(const Problem& problem, const Work& work) {
    if constexpr (requires { &Problem::prefetch; }) {
      constexpr int across = Problem::tile_cols / 64;
      for (int i = thread(); i < tile_rows * across; i += Threads)
        problem.prefetch(work.row + i / across, work.col + i % across * 64);
    }
  }

  /// Calls `acquire(half)` and `release(half)` round its use of each. A batch of rows is read while the one before is
  /// written, and the loop over them is not unrolled, which would overflow the instruction cache.
  __device__ __forceinline__ static void write(const Problem& problem, const Work& work, Half* halves, auto acquire,
                                               auto release, int pause = 0) {
    const int distance = distance_of(problem), first_col = thread() % lanes * 8;
    const int own_col = first_col + (first_col & -distance), col = work.col + own_col;
    const auto own_row = [&](int turn, int i) { return thread() / lanes + (turn % turns * batch + i) * rows_at_once; };
    // Where the threads run past their rows, they get one past any extent.
    const auto row_of = [&](int turn, int i) {
      return own_row(turn, i) < 64 && turn < 2 * turns ? work.row + turn / turns * 64 + own_row(turn, i) : 1 << 30;
    };
    Inputs next[batch], now[batch];
    const auto read = [&](int turn) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if constexpr (reads) next[i] = problem.read(row_of(turn, i), col);
      }
    };
    read(0);
#pragma unroll 1
    for (int turn = 0; turn < 2 * turns; ++turn) {
      const int half = turn / turns;
      if (turn % turns == 0) acquire(half);
      Eight sums[batch][parts];
#pragma unroll
      for (int i = 0; i < batch * parts; ++i) {
        const int row = ::min(own_row(turn, i / parts), 63), chunk = (own_col + i % parts * distance) / 8;
        sums[i / parts][i % parts] = *reinterpret_cast<const Eight*>(halves[half].chunk_at(row, chunk, 0, chunk / 8 * 8));
        now[i / parts] = next[i / parts];
      }
      read(turn + 1);
      if (turn % turns == turns - 1) release(half);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if (i > 0 && i == count % batch && turn % turns == turns - 1) break;
        const auto with = [&](auto... packs) {
          if constexpr (reads) {
            problem.write(work, row_of(turn, i), col, packs..., now[i]);
          } else {
            problem.write(work, row_of(turn, i), col, packs...);
          }
        };
        if constexpr (parts == 2) {
          with(sums[i][0], sums[i][1]);
        } else {
          with(sums[i][0]);
        }
      }
      if (pause > 0) __nanosleep(pause);
    }
  }

 private:
  struct NoInputs {
    struct Inputs {};
  };
  static constexpr bool reads = requires { &Problem::read; };
  using Inputs = typename std::conditional_t<reads, Problem, NoInputs>::Inputs;
  static constexpr int parts = requires { &Problem::pair_distance; } ? 2 : 1, lanes = Problem::tile_cols / parts / 8;
  static constexpr int rows_at_once = Threads / lanes, count = ceil_div(64, rows_at_once);
  static constexpr int batch = (Threads == group_threads ? 4 : 6) / parts, turns = ceil_div(count, batch);

  __device__ static int thread() { return static_cast<int>(threadIdx.x % group_threads); }

  __device__ static int distance_of(const Problem& problem) {
    if constexpr (parts == 2) {
      return problem.pair_distance();
    } else {
      return Problem::tile_cols;
    }
  }
};

}  // namespace pb::cuda::PB_PATH
