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

  /// The nearest pack that exists. The compiler leaves the load where it stands, ahead of the stores that follow.
  __device__ Eight load(int row, int col) const {
    Eight values;
    asm volatile("ld.global.L1::no_allocate.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(values.pairs[0]), "=r"(values.pairs[1]), "=r"(values.pairs[2]), "=r"(values.pairs[3])
                 : "l"(at(::min(row, rows - 1), ::min(col, cols - 8))));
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

template <class Problem, class Sums>
__device__ __forceinline__ void use_sums(const Problem& problem, Sums& sums, const Work& work, int row) {
  if constexpr (requires { problem.use(sums, work, row); }) problem.use(sums, work, row);
}

/// How a warpgroup hands a tile to `write`. It passes through shared memory, so that a warp covers whole lines of
/// global memory.
template <class Problem>
class Writer {
 public:
  using Rounded = Tile<tile_rows<Problem>, Problem::tile_cols>;

  /// A batch of rows is read while the one before is written. The loop over them is not unrolled, which would overflow
  /// the instruction cache.
  __device__ __forceinline__ static void write(const Problem& problem, const Work& work, Rounded& tile) {
    const int distance = distance_of(problem), own_row = thread() / lanes, first_col = thread() % lanes * 8;
    const int own_col = first_col + (first_col & -distance), col = work.col + own_col;
    Inputs next[batch], now[batch];
    const auto read = [&](int top) {
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        if constexpr (reads) next[i] = problem.read(work.row + own_row + top + i * rows_at_once, col);
      }
    };
    read(0);
#pragma unroll 1
    for (int top = 0; top < tile_rows<Problem>; top += batch * rows_at_once) {
      Eight sums[batch][parts];
#pragma unroll
      for (int i = 0; i < batch * parts; ++i) {
        const int rows = top + i / parts * rows_at_once, chunk = (own_col + i % parts * distance) / 8;
        sums[i / parts][i % parts] =
            *reinterpret_cast<const Eight*>(tile.chunk_at(own_row, chunk, rows, chunk / 8 * 8));
        now[i / parts] = next[i / parts];
      }
      if (top + batch * rows_at_once < tile_rows<Problem>) read(top + batch * rows_at_once);
#pragma unroll
      for (int i = 0; i < batch; ++i) {
        const auto with = [&](auto... packs) {
          const int row = work.row + own_row + top + i * rows_at_once;
          if constexpr (reads) {
            problem.write(work, row, col, packs..., now[i]);
          } else {
            problem.write(work, row, col, packs...);
          }
        };
        if constexpr (parts == 2) {
          with(sums[i][0], sums[i][1]);
        } else {
          with(sums[i][0]);
        }
      }
    }
    __syncwarp();
  }

 private:
  struct NoInputs {
    struct Inputs {};
  };
  static constexpr bool reads = requires { &Problem::read; };
  using Inputs = typename std::conditional_t<reads, Problem, NoInputs>::Inputs;
  static constexpr int parts = requires { &Problem::pair_distance; } ? 2 : 1, lanes = Problem::tile_cols / parts / 8;
  static constexpr int rows_at_once = group_threads / lanes, batch = (tile_rows<Problem> == 192 ? 6 : 4) / parts;
  static_assert(tile_rows<Problem> % (batch * rows_at_once) == 0);

  __device__ static int thread() { return static_cast<int>(ptx::thread_in_block() % group_threads); }

  __device__ static int distance_of(const Problem& problem) {
    if constexpr (parts == 2) {
      return problem.pair_distance();
    } else {
      return Problem::tile_cols;
    }
  }
};

}  // namespace pb::cuda::PB_PATH
