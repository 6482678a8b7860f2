// A tile holds whole heads, so a thread of the epilogue gets both channels of its pairs. It turns sums that are rounded
// to bf16, so its results are those of the separate ops.
#include <pullback/backends/cuda/gemm/rope_product.h>

#include <pullback/backends/cuda/gemm/product.cuh>
#include <pullback/backends/cuda/kit/divisor.cuh>
#include <pullback/backends/cuda/ops/rotary.cuh>

namespace pb::cuda {
namespace PB_PATH {
namespace {

/// An axis cut in three. The last part has no end.
struct Thirds {
  int starts[3] = {0, INT32_MAX, INT32_MAX};

  __device__ int part(int index) const { return (index >= starts[1] ? 1 : 0) + (index >= starts[2] ? 1 : 0); }
  __device__ int own(int index) const { return index - starts[part(index)]; }
};

/// Up to three matrices above one another, as one operand.
struct StackedWeights {
  static constexpr bool transposed = false;

  explicit StackedWeights(std::span<const Tensor> w) : parts{w.front(), w[w.size() / 2], w.back()} {
    for (std::size_t i = 1; i < w.size(); ++i)
      lines.starts[i] = lines.starts[i - 1] + static_cast<int>(w[i - 1].rows());
  }

#ifdef PB_SM90
  __device__ auto source(int index) const { return parts[lines.part(index)].source(lines.own(index)); }
#else
  using Line = Dense<>::Line;
  __device__ Line line(int index, int batch) const { return parts[lines.part(index)].line(lines.own(index), batch); }
  __device__ Index depth(int k, int batch) const { return parts[0].depth(k, batch); }
  __device__ const BFloat16* at(Line line, Index depth) const { return parts[0].at(line, depth); }
#endif

  Dense<> parts[3];
  Thirds lines;
};

struct RopeProduct {
  static constexpr int tile_cols = widest_tile;
  Dense<> a;
  StackedWeights b;
  Output<BFloat16> results[3];
  Thirds columns;
  const BFloat16* bias;
  RotaryTables tables;
  Divisor length;
  int rows, cols, depth, pairs, last_position;

  using Inputs = Angles<8>;

  __host__ __device__ Extent extent() const { return {rows, cols, depth}; }

  /// Only a row's first tile does this, and `read` then need only clamp.
  __device__ void check_position(int row) const {
    const int position = tables.positions[::min(row, rows - 1)];
    if (position < 0 || position > last_position) tables.bad_position.report(position, tables.rows);
  }

  __device__ __forceinline__ void use(auto& sums, const Work& work, int row) const {
    if (tables.positions != nullptr && work.col == 0) {
#pragma unroll 1
      for (int r = 0; r < sums.lane_rows; ++r) check_position(row + sums.row(r));
      __syncwarp();
    }
    if (bias == nullptr) return;
#pragma unroll
    for (int c = 0; c < sums.lane_cols; c += 2) {
      const auto two = Pack<BFloat16, 2>::load(bias + ::min(work.col + sums.col(c), cols - 2));
#pragma unroll
      for (int r = 0; r < sums.lane_rows; ++r) sums.at[r][c] += two[0], sums.at[r][c + 1] += two[1];
    }
  }

  __device__ int pair_distance() const { return pairs; }
  __device__ Inputs read(int row, int col) const {
    int token = ::min(row, rows - 1);
    const unsigned position = tables.positions != nullptr ? __ldg(tables.positions + token) : length.take(token);
    const Index at = Index{::min(position, static_cast<unsigned>(last_position))} * pairs + (col & (pairs - 1));
    return {Pack<float, 8>::load(tables.cos + at), Pack<float, 8>::load(tables.sin + at)};
  }
  __device__ void write(const Work& /*work*/, int row, int col, Eight low, Eight high, Inputs angles) const {
    Pairs<BFloat16, 8, RopeStyle::half> head{{low, high}};
    const auto turned = head.turned<RopeStyle::half>(angles);
    if (col < columns.starts[2]) head = turned;
    const Output<BFloat16>& to = results[columns.part(col)];
    to.store(row, columns.own(col), head.packs[0]);
    to.store(row, columns.own(col) + pairs, head.packs[1]);
  }
};

}  // namespace
}  // namespace PB_PATH

template <>
void rope_product<PB_PATH::path>(Stream stream, const ops::QkvRope& op, const Tensor& a, std::span<const Tensor> w,
                                 const Tensor& bias) {
  using namespace PB_PATH;
  const auto flat = [&](const Tensor& heads) { return heads.reshaped({a.rows(), heads.size(2) * heads.size(3)}); };
  const Tensor q = flat(op.q), k = flat(op.k), v = flat(op.v);
  const auto narrow = [](Index size) { return static_cast<int>(std::min<Index>(size, INT32_MAX)); };
  launch_product(stream, RopeProduct{.a = a,
                                     .b = StackedWeights(w),
                                     .results = {q, k, v},
                                     .columns = {{0, narrow(q.cols()), narrow(q.cols() + k.cols())}},
                                     .bias = static_cast<const BFloat16*>(bias.defined() ? bias.address() : nullptr),
                                     .tables = rotary_tables(op.cos, op.sin, op.positions, 1,
                                                             "split_rope: positions holds {0}, outside [0, {1})"),
                                     .length = Divisor(op.x.size(1)),
                                     .rows = narrow(a.rows()),
                                     .cols = narrow(q.cols() + 2 * k.cols()),
                                     .depth = narrow(a.cols()),
                                     .pairs = narrow(op.cos.cols()),
                                     .last_position = narrow(op.cos.rows() - 1)});
}

}  // namespace pb::cuda
