// The loss with no logits in memory. The rows that count are gathered first, so the three GEMMs skip the others, and
// read their number from the device.
//
// The first GEMM's epilogue stores E = exp(z - reference) in bf16, which is as precise for logits in the hundreds as
// for small ones. A row's reference is its target's logit, which a dot product gives beforehand, so no later pass need
// rescale E. With f = 1 / (the row's sum, times the number of rows), and the target's entry less that sum:
//
//   dx = f (E W)        dW = E^T (f x)
//
// If some logit is so far above the target's that E could overflow, its row takes the largest as its reference, and
// the first GEMM runs again. Otherwise that launch finds no rows.
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/backends/cuda/loss/linear_cross_entropy.h>

#include <pullback/backends/cuda/fast_math.cuh>
#include <pullback/backends/cuda/gemm/product.cuh>
#include <pullback/backends/cuda/kit/team.cuh>
#include <pullback/backends/cuda/loss/targets.cuh>

namespace pb::cuda {
namespace PB_PATH {
namespace {

/// E is scaled by 2^-headroom, and stays below 2^headroom. That leaves half of the exponents for the products.
constexpr float headroom = 40, log2_e = 1.44269504F, largest_lead = 2 * headroom / log2_e;

__device__ float scaled_exp(float z, float reference) { return fast_exp2(fmaf(z - reference, log2_e, -headroom)); }

struct Row {
  int target;
  float picked, reference;  ///< The target's logit, before any cap; and after it, unless that is too low.
  float factor;
};

/// What the device knows of a chunk.
struct Plan {
  int rows, rows_again, splits;
};

struct Chunk {
  const int *order, *counted;  ///< The chunk's part of the list of rows; and the number that count, in all chunks.
  int first, size, width, classes, tiles;
  Plan* plan;
  Row* rows;
  float2* partial;  ///< [size, tiles]: the sum of E and the largest logit, both without the target.
  BFloat16 *inputs, *scaled_inputs;
  Output<BFloat16> exponentials;
};

constexpr int listing_threads = 1024;

/// One block. Lists the rows that count, in their order, and the others from the far end.
__global__ void __launch_bounds__(listing_threads)
    list_rows(Targets targets, int rows, int* order, int* counted, Fault bad_target) {
  __shared__ int of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int total = 0;
  for (int first = 0; first < rows; first += listing_threads) {
    const int row = first + threadIdx.x;
    const bool counts = row < rows && targets.checked(row, bad_target);
    const unsigned votes = __ballot_sync(~0U, counts);
    __syncthreads();
    if (lane == 0) of_warp[warp] = __popc(votes);
    __syncthreads();
    const int before =
        total + __reduce_add_sync(~0U, lane < warp ? of_warp[lane] : 0) + __popc(votes & ((1U << lane) - 1));
    if (row < rows) order[counts ? before : rows - 1 - (row - before)] = row;
    total += __reduce_add_sync(~0U, of_warp[lane]);
  }
  if (threadIdx.x == 0) *counted = total;
}

/// How the GEMM for dx may be split, whose result alone has too few tiles.
struct Splitting {
  int tile_rows, tile_cols, workers, room;
};

/// A warp for each row. Rows that do not count become zeros, since a tile's worth of them is read.
template <class Cap>
__global__ void gather_rows(Chunk c, const BFloat16* x, const BFloat16* weight, const std::int32_t* targets, Cap cap,
                            Splitting splitting) {
  const int row = static_cast<int>(thread_index() / 32), lane = threadIdx.x % 32;
  const int count = ::max(0, ::min(*c.counted - c.first, c.size));
  if (thread_index() == 0) {
    const auto tiles = static_cast<int>(ceil_div(count, splitting.tile_rows) * ceil_div(c.width, splitting.tile_cols));
    *c.plan = {count, 0,
               best_splits(tiles, c.classes / step_depth, splitting.workers, splitting.room / ::max(count, 1))};
  }
  if (row >= c.size) return;
  const int target = row < count ? targets[c.order[row]] : 0;
  float z = 0;
  for (int col = 8 * lane; col < c.width; col += 256) {
    const Eight own = row < count ? Eight::load(x + Index{c.order[row]} * c.width + col) : Eight{};
    const Eight w = Eight::load(weight + Index{target} * c.width + col);
    own.store(c.inputs + Index{row} * c.width + col);
#pragma unroll
    for (int i = 0; i < 8; ++i) z = fmaf(own[i], w[i], z);
  }
  z = Sums<1>{z}.over(Team{32}).of[0];
  if (lane == 0) c.rows[row] = {row < count ? target : -1, z, cap(z)};
}

template <class Cap>
struct Exponentials {
  static constexpr int tile_cols = widest_tile;
  Dense<> a, b;
  Chunk c;
  const int* count;
  Cap cap;

  __device__ Extent extent() const { return {*count, c.classes, c.width}; }

  template <class Sums>
  __device__ __forceinline__ void use(Sums& z, const Work& work, int top) const {
#pragma unroll
    for (int r = 0; r < Sums::lane_rows; ++r) {
      const int row = top + z.row(r);
      const Row& own = c.rows[::min(row, c.size - 1)];
      const int target = own.target - work.col, end = c.classes - work.col;
      const float reference = own.reference;
      if (__any_sync(~0U, static_cast<unsigned>(target) < tile_cols || end < tile_cols)) {
        const int own_target = target - z.col(0), own_end = end - z.col(0);
#pragma unroll
        for (int i = 0; i < Sums::lane_cols; ++i) {
          const int col = i / 2 * 8 + i % 2;
          if (col == own_target || col >= own_end) z.at[r][i] = -INFINITY;
        }
      }
      float sum = 0, largest = -INFINITY;
#pragma unroll
      for (float& x : z.at[r]) {
        const float capped = cap(x), e = scaled_exp(capped, reference);
        sum += e, largest = fmaxf(largest, capped);
        x = e * cap.slope(x);
      }
      for (const int lanes : {1, 2})
        sum += __shfl_xor_sync(~0U, sum, lanes), largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, lanes));
      if (row < c.size && end > 0 && lane_index() % 4 == 0)
        c.partial[Index{row} * c.tiles + work.col / tile_cols] = {sum, largest};
      __syncwarp();
    }
  }

  __device__ void write(const Work& /*work*/, int row, int col, Eight e) const { c.exponentials.store(row, col, e); }
};

/// A warp for each row: its term of the loss, its factor, and the target's entry of E. The target is kept out of the
/// sum until here, so that a small loss and its gradient keep their relative precision.
template <class Cap>
__global__ void normalize_rows(Chunk c, float* terms, Cap cap, bool again) {
  const int row = static_cast<int>(thread_index() / 32), lane = threadIdx.x % 32;
  if (row >= c.size || (again && c.plan->rows_again == 0)) return;
  const Row own = c.rows[row];
  float2 others{0, -INFINITY};
  const auto combine = [](float2 p, float2 q) { return float2{p.x + q.x, fmaxf(p.y, q.y)}; };
  for (int tile = lane; own.target >= 0 && tile < c.tiles; tile += 32)
    others = combine(others, c.partial[Index{row} * c.tiles + tile]);
  others = Team{32}.reduce(others, combine);
  if (!again && others.y - own.reference > largest_lead) {
    if (lane == 0) c.rows[row].reference = others.y, c.plan->rows_again = c.plan->rows;
    return;
  }

  const float share = 1 / static_cast<float>(::max(*c.counted, 1)), picked = cap(own.picked);
  const float e = scaled_exp(picked, own.reference), factor = own.target >= 0 ? share / (others.x + e) : 0;
  for (int col = 8 * lane; c.scaled_inputs != nullptr && col < c.width; col += 256) {
    const Eight x = Eight::load(c.inputs + Index{row} * c.width + col);
    make_pack<BFloat16, 8>([&](int i) { return factor * x[i]; }).store(c.scaled_inputs + Index{row} * c.width + col);
  }
  if (lane > 0) return;
  const float lag = own.reference - picked, odds = others.x * exp2f(headroom);
  terms[row] = own.target < 0 ? 0 : share * (lag > 0 ? lag + logf(odds) : log1pf(odds));
  c.rows[row].factor = factor;
  if (own.target >= 0 && c.exponentials.data != nullptr)
    *c.exponentials.at(row, own.target) = BFloat16(-others.x * cap.slope(own.picked));
}

/// The parts of E W, one below the other.
struct InputGradient {
  static constexpr int tile_cols = widest_tile;
  Dense<> a;
  Dense<true> b;
  Output<float> parts;
  const Plan* plan;
  int classes;

  __device__ Extent extent() const { return {plan->rows, parts.cols, classes, plan->splits}; }

  __device__ __forceinline__ void use(auto& sums, const Work& work, int top) const {
    Output<float> own = parts;
    own.rows = plan->rows, own.data = parts.at(work.split * own.rows, 0);
    own.store(top, work.col, sums);
  }
};

/// A thread for 4 elements. Adds up the parts, and puts each row back in its place.
__global__ void scatter_rows(Chunk c, const float* parts, float* dx) {
  const Index at = 4 * thread_index(), row = at / c.width, count = c.plan->rows;
  if (row >= c.size) return;
  Pack<float> sum{};
  for (int split = 0; row < count && split < c.plan->splits; ++split) {
    const auto part = Pack<float>::load(parts + split * count * c.width + at);
    sum = make_pack<float, 4>([&](int i) { return sum[i] + part[i]; });
  }
  const float factor = c.rows[row].factor;
  make_pack<float, 4>([&](int i) { return factor * sum[i]; }).store(dx + (c.order[row] - row) * c.width + at);
}

struct WeightGradient {
  static constexpr int tile_cols = widest_tile;
  Dense<true> a, b;
  Output<float> sum;
  const Plan* plan;
  bool adds;

  __device__ Extent extent() const { return {adds && plan->rows == 0 ? 0 : sum.rows, sum.cols, plan->rows}; }

  __device__ __forceinline__ void use(auto& sums, const Work& work, int top) const {
    sum.store(top, work.col, sums, adds);
  }
};

template <class Cap>
void run(Stream stream, const ops::LinearCrossEntropy& op, Cap cap) {
  constexpr Index room_for_parts = Index{64} << 20;
  const Tensor &x = op.x, &weight = op.weight;
  const int rows = static_cast<int>(x.rows()), width = static_cast<int>(x.cols());
  const int classes = static_cast<int>(weight.size(0)), tiles = static_cast<int>(ceil_div(classes, widest_tile));
  const Index stride = round_up(classes, 64), padded = round_up(classes, 8);
  const LogitChunks chunks(rows, stride * size_of(DType::bf16), tile_rows<InputGradient>);
  const Index room = chunks.room, fitting = room_for_parts / (width * size_of(DType::fp32));
  const Index part_rows = std::min(std::max(2 * room, fitting), room * ceil_div(classes, 16 * step_depth));
  const auto buffer = [&](const Shape& shape, DType dtype, bool wanted = true) -> Buffer {
    return wanted ? empty(shape, x.options(dtype)) : Tensor();
  };
  const Buffer order = buffer({rows}, DType::int32), counted = buffer({}, DType::int32);
  const Buffer plan = buffer({sizeof(Plan)}, DType::uint8), own_rows = buffer({room, sizeof(Row)}, DType::uint8);
  const Buffer terms = buffer({rows}, DType::fp32), partial = buffer({room, tiles, 2}, DType::fp32);
  const Buffer inputs = buffer({room, width}, DType::bf16);
  const Buffer scaled_inputs = buffer({room, width}, DType::bf16, op.dweight.defined());
  const Buffer scratch = buffer({room, stride}, DType::bf16, op.dx.defined() || op.dweight.defined());
  const Buffer parts = buffer({part_rows, width}, DType::fp32, op.dx.defined());
  const Targets targets{op.targets.data<std::int32_t>(), classes, op.ignore_index};
  const Splitting splitting{tile_rows<InputGradient>, worker_cols<InputGradient>, worker_count<InputGradient>(),
                            static_cast<int>(part_rows)};

  launch(list_rows, {1, listing_threads}, stream, targets, rows, order.data<int>(), counted.data<int>(),
         bad_linear_target());
  for (int first = 0; first < rows; first += static_cast<int>(chunks.rows)) {
    const int size = static_cast<int>(std::min<Index>(chunks.rows, rows - first));
    const Tensor e = scratch.defined() ? scratch.view({size, padded}, {stride, 1}) : Tensor();
    const Chunk c{.order = order.data<int>() + first,
                  .counted = counted.data<int>(),
                  .first = first,
                  .size = size,
                  .width = width,
                  .classes = classes,
                  .tiles = tiles,
                  .plan = static_cast<Plan*>(plan.address()),
                  .rows = static_cast<Row*>(own_rows.address()),
                  .partial = static_cast<float2*>(partial.address()),
                  .inputs = inputs.data<BFloat16>(),
                  .scaled_inputs = scaled_inputs.data<BFloat16>(),
                  .exponentials = e};
    const Grid warps = per_item(Index{32} * size);
    launch(gather_rows<Cap>, warps, stream, c, op.x.data<BFloat16>(), op.weight.data<BFloat16>(), targets.classes, cap,
           splitting);
    Exponentials<Cap> exponentials{inputs.narrowed(0, 0, size), weight, c, nullptr, cap};
    for (const bool again : {false, true}) {
      exponentials.count = again ? &c.plan->rows_again : &c.plan->rows;
      launch_product(stream, exponentials, {size, classes, width});
      launch(normalize_rows<Cap>, warps, stream, c, terms.data<float>() + first, cap, again);
    }
    if (op.dx.defined()) {
      launch_product(stream, InputGradient{e, weight.transposed(), parts, c.plan, classes},
                     {size, width, classes, splitting.workers});
      launch(scatter_rows, per_item(Index{size} * width / 4), stream, c, parts.data<float>(), op.dx.data<float>());
    }
    if (op.dweight.defined()) {
      const Tensor right = scaled_inputs.narrowed(0, 0, size).transposed();
      launch_product(stream, WeightGradient{e.transposed(), right, Tensor(op.dweight), c.plan, first > 0},
                     {classes, width, size});
    }
  }
  sum_into(stream, op.loss, terms, ops::Reduction(terms.shape(), {}));
}

}  // namespace
}  // namespace PB_PATH

template <>
void linear_cross_entropy<PB_PATH::path>(Stream stream, const ops::LinearCrossEntropy& op) {
  op.logit_cap ? PB_PATH::run(stream, op, SoftCap(*op.logit_cap)) : PB_PATH::run(stream, op, Uncapped{});
}

}  // namespace pb::cuda
