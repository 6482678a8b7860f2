// The operands of our own GEMM. Each is a bf16 matrix [lines, depth], whose lines are the rows of the result for a, and
// its columns for b. Neighbours in memory lie along the depth (K-major), or else, if `transposed`, along the lines.
//
// A *gathered* operand is any struct that says where each 16 aligned bytes lie. A thread calls `line` once for a tile
// and `depth` once for a step, for each of its places, so the two should do the costly arithmetic:
//
//   static constexpr bool transposed = false;
//   using Line = ...;                                        // any small type, as is Depth
//   __device__ Line line(int index, int batch) const;        // index and k may be past the extent
//   __device__ Depth depth(int k, int batch) const;
//   __device__ const BFloat16* at(Line, Depth) const;        // null for zeros
#pragma once

#include <pullback/backends/cuda/gemm/product_schedule.cuh>
#include <pullback/backends/cuda/kit/product.cuh>

namespace pb::cuda::PB_PATH {

/// A matrix, or a batch of them, with zeros past its ends. Its contiguous axis holds a multiple of 8 elements, and
/// starts on 16-byte boundaries. Hopper fetches it with the copy engine, and other cards gather it.
template <bool Transposed = false>
struct Dense {
  static constexpr bool transposed = Transposed;

#ifdef PB_SM90
  // NOLINTNEXTLINE(google-explicit-constructor): so that a problem can list its tensors
  Dense(const Tensor& matrix) : map(encode_tiles(as_heads(Transposed ? matrix.transposed() : matrix), 64, 64, true)) {}

  struct Source {
    const CUtensorMap& map;
    int line;
  };
  __device__ Source source(int line) const { return {map, line}; }

  CUtensorMap map;

 private:
  static Tensor as_heads(const Tensor& m) {
    const bool batched = m.rank() == 3;
    return m.view({batched ? m.size(0) : 1, m.size(-2), 1, m.cols()}, {batched ? m.stride(0) : 0, m.stride(-2), 0, 1});
  }
#else
  // NOLINTNEXTLINE(google-explicit-constructor)
  Dense(const Tensor& matrix)
      : data(static_cast<const BFloat16*>(matrix.address())),
        stride(matrix.stride(Transposed ? -1 : -2)),
        batch_stride(matrix.rank() == 3 ? matrix.stride(0) : 0),
        lines(static_cast<int>(matrix.size(-2))),
        depths(static_cast<int>(matrix.cols())) {}

  using Line = const BFloat16*;
  __device__ Line line(int index, int batch) const {
    return index < lines ? data + batch * batch_stride + index * (Transposed ? 1 : stride) : nullptr;
  }
  __device__ Index depth(int k, int /*batch*/) const { return k < depths ? k * (Transposed ? stride : 1) : -1; }
  __device__ const BFloat16* at(Line line, Index depth) const {
    return line != nullptr && depth >= 0 ? line + depth : nullptr;
  }

  const BFloat16* data;
  Index stride, batch_stride;
  int lines, depths;
#endif
};

/// Two matrices of one shape, of which each fills half of a `widest_tile`, such as the weights of gate and up.
struct Halves {
  static constexpr bool transposed = false;
  static constexpr int width = widest_tile / 2;

  /// The columns of the extent, for so many lines in each half.
  static PB_HOST_DEVICE int cols(int lines) { return static_cast<int>(2 * round_up(lines, width)); }

#ifdef PB_SM90
  __device__ auto source(int index) const { return halves[index / width % 2].source(own(index)); }
#else
  using Line = Dense<>::Line;
  __device__ Line line(int index, int batch) const { return halves[index / width % 2].line(own(index), batch); }
  __device__ Index depth(int k, int batch) const { return halves[0].depth(k, batch); }
  __device__ const BFloat16* at(Line line, Index depth) const { return halves[0].at(line, depth); }
#endif
  /// The line within its half.
  __device__ static int own(int index) { return index / widest_tile * width + index % width; }

  Dense<> halves[2];
};

template <class Operand>
concept Gathered = requires { typename Operand::Line; };

/// One step of an operand in shared memory. Either way round, each 64 lines are 8 KB of their own.
template <class Operand, int Lines>
struct Slab {
  std::conditional_t<Operand::transposed, Tile<step_depth, Lines>, Tile<Lines, step_depth>> tile;

  /// [Lines, step_depth]
  __device__ auto matrix() const {
    auto stored = view(tile);
    if constexpr (on_hopper) stored.chunk &= 0x3FFF;  // in a cluster, the upper bits of an address name the block
    if constexpr (Operand::transposed) {
      return stored.transposed();
    } else {
      return stored;
    }
  }
};

template <class Problem>
concept Gathers = Gathered<decltype(Problem::a)> || Gathered<decltype(Problem::b)>;

/// As many as the registers hold, of which gathering takes some.
template <class Problem>
inline constexpr int tile_rows = !on_hopper || Gathers<Problem> ? 128 : 192;

template <class Problem>
struct Stage {
  Slab<decltype(Problem::a), tile_rows<Problem>> a;
  Slab<decltype(Problem::b), Problem::tile_cols> b;
};

/// A thread's share of a gathered operand, for one tile. A whole warpgroup takes part.
template <class Operand, int Lines>
class Gatherer {
 public:
  __device__ __forceinline__ Gatherer(const Operand& operand, int first, int batch) : operand_(operand), batch_(batch) {
#pragma unroll
    for (int i = 0; i < count; ++i)
      lines_[i] = operand.line(first + (across ? 64 * i + 8 * chunk() : 16 * i + row()), batch);
  }

  __device__ __forceinline__ void load(Slab<Operand, Lines>& to, int step) const {
#pragma unroll
    for (int r = 0; r < (across ? step_depth : 1); r += 16) {
      const auto depth = operand_.depth(step_depth * step + (across ? r + row() : 8 * chunk()), batch_);
#pragma unroll
      for (int i = 0; i < count; ++i) {
        const BFloat16* from = operand_.at(lines_[i], depth);
        ptx::copy_async(to.tile.chunk_at(row(), chunk(), across ? r : 16 * i, across ? 8 * i : 0), from,
                        from != nullptr);
      }
    }
  }

 private:
  static constexpr bool across = Operand::transposed;
  static constexpr int count = Lines / (across ? 64 : 16);

  __device__ static int row() { return static_cast<int>(threadIdx.x % group_threads / 8); }
  __device__ static int chunk() { return static_cast<int>(threadIdx.x % 8); }

  const Operand& operand_;
  int batch_;
  typename Operand::Line lines_[count];
};

}  // namespace pb::cuda::PB_PATH
