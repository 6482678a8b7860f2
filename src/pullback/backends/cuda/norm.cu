// Both norms, in one pass over memory each way. A team holds its row in registers between the reductions and the
// store. What does not fit, beyond 8,192 bf16 in backward, is read again, from L2.
#include <pullback/backends/cuda/sum.h>
#include <pullback/ops/norm.h>
#include <pullback/backends/cuda/pack.cuh>
#include <pullback/backends/cuda/team.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

constexpr int most_threads = 512;

/// Packs of each row that a thread holds. Four loads in flight hide the latency of memory, and backward has two rows.
constexpr int forward_slots = 4, backward_slots = 2;

struct Problem {
  Index rows, cols;
  Team team;
  float eps, per_col;  ///< 1 / cols
};

/// The columns that one thread takes: every team.size-th pack, or none if its team has no row. Only a team that
/// fills its block can have columns that are not held.
template <int N, int Slots>
struct Share {
  __device__ Share(const Problem& problem, bool live)
      : first(problem.team.rank() * N),
        step(problem.team.size * N),
        held_end(live ? static_cast<int>(std::min<Index>(problem.cols, Slots * step)) : 0),
        cols(problem.cols) {}

  /// Both call `f(slot, column)`. The packs that are not held have the slot `Slots`.
  template <class F>
  __device__ void for_each_held(F f) const {
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      if (first + slot * step < held_end) f(slot, first + slot * step);
    }
  }
  template <class F>
  __device__ void for_each(F f) const {
    for_each_held(f);
#pragma unroll 1
    for (Index column = held_end + first; held_end > 0 && column < cols; column += step) f(Slots, column);
  }

  int first, step, held_end;
  Index cols;
};

/// A thread's share of one row.
template <class T, int N, int Slots>
struct Row {
  __device__ Row(const Share<N, Slots>& share, const T* data) : data(data) {
    share.for_each_held([&](int slot, Index column) { held[slot] = Pack<T, N>::load(data + column); });
  }
  __device__ Pack<T, N> operator()(int slot, Index column) const {
    return slot < Slots ? held[slot] : Pack<T, N>::load(data + column);
  }

  const T* data;
  Pack<T, N> held[Slots] = {};
};

/// Only a centred norm may lack a parameter.
template <bool Centered, int N, class T>
__device__ Pack<T, N> load_or(float absent, const T* parameter, Index column) {
  return Centered && !parameter ? make_pack<T, N>([&](int) { return absent; }) : Pack<T, N>::load(parameter + column);
}

/// Subtracted before anything is squared, so that a large mean does not cancel the variance away.
template <bool Centered, class T, int N, int Slots>
__device__ float center_of(const Row<T, N, Slots>& x, const Share<N, Slots>& share, const Problem& problem) {
  if (!Centered) return 0;
  Sums<1> total{};
  share.for_each([&](int slot, Index column) {
    const auto values = x(slot, column);
#pragma unroll
    for (int i = 0; i < N; ++i) total.of[0] += values[i];
  });
  return total.over(problem.team).of[0] * problem.per_col;
}

template <class T, int N, bool Centered>
__global__ void __launch_bounds__(most_threads, 2)
    norm_forward(Problem problem, const T* __restrict__ xs, const T* __restrict__ weight, const T* __restrict__ bias,
                 T* __restrict__ y) {
  const Index row = problem.team.index();
  const Share<N, forward_slots> share(problem, row < problem.rows);
  const Row x(share, xs + row * problem.cols);
  const float center = center_of<Centered>(x, share, problem);
  Sums<1> squares{};
  share.for_each([&](int slot, Index column) {
    const auto values = x(slot, column);
#pragma unroll
    for (int i = 0; i < N; ++i) squares.of[0] += (values[i] - center) * (values[i] - center);
  });
  const float scale = rsqrtf(squares.over(problem.team).of[0] * problem.per_col + problem.eps);
  share.for_each([&](int slot, Index column) {
    const auto values = x(slot, column), w = load_or<Centered, N>(1, weight, column);
    const auto b = Centered ? load_or<Centered, N>(0, bias, column) : w;
    make_pack<T, N>([&](int i) {
      const float scaled = (values[i] - center) * scale * w[i];
      return Centered ? scaled + b[i] : scaled;
    }).store(y + row * problem.cols + column);
  });
}

/// A parameter's gradient over the rows of one block, which goes to that block's row of `all`, unless `all` is null.
/// Columns that are not held are summed there directly.
template <int N, int Slots>
struct BlockSums {
  __device__ BlockSums(const Problem& problem, float* all) : sums(all ? all + blockIdx.x * problem.cols : nullptr) {
    Share<N, Slots>(problem, true).for_each([&](int slot, Index column) {
      if (slot == Slots && sums) Pack<float, N>{}.store(sums + column);
    });
  }

  template <class Term>
  __device__ void add(int slot, Index column, Term term) {
    if (slot < Slots) {
#pragma unroll
      for (int i = 0; i < N; ++i) held[slot][i] += term(i);
    } else if (sums) {
      const auto so_far = Pack<float, N>::load(sums + column);
      make_pack<float, N>([&](int i) { return so_far[i] + term(i); }).store(sums + column);
    }
  }

  /// Adds up the block's teams, in order.
  __device__ void store(const Problem& problem) const {
    if (!sums) return;
    __shared__ alignas(16) float staged[most_threads * N];
    const int span = problem.team.size * N;
#pragma unroll
    for (int slot = 0; slot < Slots; ++slot) {
      __syncthreads();
      held[slot].store(staged + threadIdx.x * N);
      __syncthreads();
      for (int column = threadIdx.x; column < span && slot * span + column < problem.cols; column += most_threads) {
        float total = 0;
        for (int at = column; at < most_threads * N; at += span) total += staged[at];
        sums[slot * span + column] = total;
      }
    }
  }

  float* sums;
  Pack<float, N> held[Slots] = {};
};

__device__ void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" : : "l"(address)); }

/// A second set of sums leaves registers for only one block.
constexpr int backward_blocks(bool centered, int pack) { return centered && pack > 1 ? 1 : 2; }

/// With c = x - center and h = dy weight: dx = scale (h - mean(h) - c scale^2 mean(h c)), without mean(h) if the norm
/// is not centred. The blocks are persistent, so that the parameters' partial sums are few; `teams` counts
/// those of the whole grid.
template <class T, int N, bool Centered>
__global__ void __launch_bounds__(most_threads, backward_blocks(Centered, N))
    norm_backward(Problem problem, int teams, const T* __restrict__ xs, const T* __restrict__ weight,
                  const T* __restrict__ dy, T* __restrict__ dx, float* dweights, float* dbiases) {
  BlockSums<N, backward_slots> dweight(problem, dweights), dbias(problem, Centered ? dbiases : nullptr);
  // A block goes on for as long as its first team has a row.
  const int later_teams = most_threads / problem.team.size - 1;
  for (Index row = problem.team.index(); (row & ~Index{later_teams}) < problem.rows; row += teams) {
    const Index start = row * problem.cols;
    const Share<N, backward_slots> share(problem, row < problem.rows);
    const Row x(share, xs + start), cotangent(share, dy + start);
    if constexpr (backward_blocks(Centered, N) == 1) {  // no other block keeps memory busy while this one computes
      const Index next = row + teams;
      Share<N, backward_slots>(problem, next < problem.rows).for_each_held([&](int /*slot*/, Index column) {
        prefetch(xs + next * problem.cols + column);
        prefetch(dy + next * problem.cols + column);
      });
    }
    const float center = center_of<Centered>(x, share, problem);

    Sums<Centered ? 3 : 2> sums{};  // of c^2, h c and h
    share.for_each([&](int slot, Index column) {
      const auto values = x(slot, column), g = cotangent(slot, column), w = load_or<Centered, N>(1, weight, column);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float c = values[i] - center, h = g[i] * w[i];
        sums.of[0] += c * c;
        sums.of[1] += h * c;
        if constexpr (Centered) sums.of[2] += h;
      }
    });
    sums = sums.over(problem.team);
    const float scale = rsqrtf(sums.of[0] * problem.per_col + problem.eps);
    const float slope = sums.of[1] * problem.per_col * scale;
    float mean_h = 0;
    if constexpr (Centered) mean_h = sums.of[2] * problem.per_col;

    share.for_each([&](int slot, Index column) {
      const auto values = x(slot, column), g = cotangent(slot, column), w = load_or<Centered, N>(1, weight, column);
      const auto unit = [&](int i) { return (values[i] - center) * scale; };
      dweight.add(slot, column, [&](int i) { return g[i] * unit(i); });
      if (Centered) dbias.add(slot, column, [&](int i) { return static_cast<float>(g[i]); });
      const auto result = make_pack<T, N>([&](int i) { return scale * (g[i] * w[i] - mean_h - unit(i) * slope); });
      if (dx) result.store(dx + start + column);
    });
  }
  dweight.store(problem);
  dbias.store(problem);
}

/// Calls `f.operator()<T, N>(problem)`.
template <class F>
void with_problem(const Tensor& x, double eps, int slots, const F& f) {
  if (x.cols() == 0) return;
  with_float(x.dtype(), [&]<class T>() {
    with_pack<T>(x.cols() % pack_size<T> == 0, [&]<int N>() {
      f.template operator()<T, N>(Problem{x.rows(), x.cols(), Team::for_row(x.cols() / N, slots, most_threads),
                                          static_cast<float>(eps), 1 / static_cast<float>(x.cols())});
    });
  });
}

template <bool Centered>
void normalize(Stream stream, const Field& x, const Field& weight, const Field& bias, double eps, const Buffer& y) {
  with_problem(x, eps, forward_slots, [&]<class T, int N>(const Problem& problem) {
    launch(norm_forward<T, N, Centered>, problem.team.grid(problem.rows, 128), stream, problem, x.data<T>(),
           weight.data<T>(), bias.data<T>(), y.data<T>());
  });
}

template <bool Centered>
void pull_back(Stream stream, const Field& x, const Field& weight, const Field& bias, double eps, const Tensor& dy) {
  with_problem(x, eps, backward_slots, [&]<class T, int N>(const Problem& problem) {
    Grid grid = problem.team.grid(problem.rows, most_threads);
    grid.blocks = std::min<Index>(grid.blocks, sm_count() * backward_blocks(Centered, N));
    const int teams = static_cast<int>(grid.blocks) * (most_threads / problem.team.size);
    const Shape by_block{grid.blocks, problem.cols};
    const Buffer dweights = weight.grad.defined() ? empty(by_block, weight.grad.options()) : Tensor();
    const Buffer dbiases = bias.grad.defined() ? empty(by_block, bias.grad.options()) : Tensor();
    launch(norm_backward<T, N, Centered>, grid, stream, problem, teams, x.data<T>(), weight.data<T>(), dy.data<T>(),
           x.grad.data<T>(), dweights.data<float>(), dbiases.data<float>());
    if (dweights.defined()) sum_into(stream, weight.grad, dweights, Reduction(by_block, {0}));
    if (dbiases.defined()) sum_into(stream, bias.grad, dbiases, Reduction(by_block, {0}));
  });
}

}  // namespace

void RmsNorm::cuda(Stream stream) { normalize<false>(stream, x, weight, {}, eps, y); }

void RmsNorm::cuda_vjp(Stream stream) { pull_back<false>(stream, x, weight, {}, eps, y.grad); }

void LayerNorm::cuda(Stream stream) { normalize<true>(stream, x, weight, bias, eps, y); }

void LayerNorm::cuda_vjp(Stream stream) { pull_back<true>(stream, x, weight, bias, eps, y.grad); }

}  // namespace pb::ops
