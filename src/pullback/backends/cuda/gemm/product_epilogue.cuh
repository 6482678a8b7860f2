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

/// How the first `Threads` of a warpgroup hand 64 rows of a tile to `write`. They pass through shared memory, so that a
/// warp covers whole lines of global memory.
template <class Problem, int Threads>
class Writer {
 public:
  using Rows = Tile<64, Problem::tile_cols>;

  __device__ static void prefetch(const Problem& problem, const Work& work) {
    if constexpr (requires { &Problem::prefetch; }) {
      constexpr int across = Problem::tile_cols / 64;
      for (int i = thread(); i < tile_rows * across; i += Threads)
        problem.prefetch(work.row + i / across, work.col + i % across * 64);
    }
  }

  __device__ __forceinline__ Writer(const Problem& problem, const Work& work, int half)
      : problem_(problem),
        work_(work),
        end_(work.row + 64 * half + 64),
        row_(end_ - 64 + thread() / lanes),
        col_(work.col + own_col()) {
#pragma unroll
    for (int i = 0; i < window; ++i) read(i, i);
  }

  /// After this, `rows` may be used again.
  __device__ __forceinline__ void take(Rows& rows) {
    const int own_row = static_cast<int>(ptx::thread_in_block() % group_threads) / lanes;
#pragma unroll
    for (int i = 0; i < count * parts; ++i) {
      const int row = ::min(own_row + i / parts * rows_at_once, 63);
      const int chunk = (own_col() + i % parts * distance()) / 8;
      sums_[i / parts][i % parts] = *reinterpret_cast<const Eight*>(rows.chunk_at(row, chunk, 0, chunk / 8 * 8));
    }
  }

  /// The loop is not unrolled, which would overflow the instruction cache, so the sums move up in their registers.
  __device__ __forceinline__ void write() {
#pragma unroll 1
    for (int first = 0; first < count; first += window) {
#pragma unroll
      for (int i = 0; i < window; ++i) {
        if (i == count % window && i > 0 && first + i == count) return;
        const int row = row_of(first + i);
        if constexpr (parts == 2 && reads) {
          problem_.write(work_, row, col_, sums_[i][0], sums_[i][1], inputs_[i]);
        } else if constexpr (parts == 2) {
          problem_.write(work_, row, col_, sums_[i][0], sums_[i][1]);
        } else if constexpr (reads) {
          problem_.write(work_, row, col_, sums_[i][0], inputs_[i]);
        } else {
          problem_.write(work_, row, col_, sums_[i][0]);
        }
        read(i, first + window + i);
      }
#pragma unroll
      for (int i = 0; i < (count - window) * parts; ++i)
        sums_[i / parts][i % parts] = sums_[i / parts + window][i % parts];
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
  static constexpr int window = sizeof(Inputs) > 32 ? 2 : 4;  // of reads in flight

  __device__ int distance() const {
    if constexpr (parts == 2) {
      return problem_.pair_distance();
    } else {
      return Problem::tile_cols;
    }
  }
  __device__ int own_col() const {
    const int col = thread() % lanes * 8;
    return col + (col & -distance());
  }
  __device__ static int thread() { return static_cast<int>(threadIdx.x % group_threads); }

  __device__ __forceinline__ void read(int slot, int i) {
    if constexpr (reads) inputs_[slot] = problem_.read(row_of(i), col_);
  }
  /// Where the threads run past their 64 rows, they get a row past any extent.
  __device__ int row_of(int i) const { return row_ + i * rows_at_once < end_ ? row_ + i * rows_at_once : 1 << 30; }

  const Problem& problem_;
  const Work& work_;
  int end_, row_, col_;
  Eight sums_[count][parts];
  Inputs inputs_[window];
};

}  // namespace pb::cuda::PB_PATH
