// All the norms, in one pass over memory each way. A team holds its row in registers between the reductions and the
// store. What does not fit, beyond 8,192 bf16 in backward, is read again, from L2.
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/ops/add_rms_norm.h>
#include <pullback/ops/norm.h>
#include <pullback/backends/cuda/kit/logistic.cuh>
#include <pullback/backends/cuda/kit/occupancy.cuh>
#include <pullback/backends/cuda/kit/ptx.cuh>
#include <pullback/backends/cuda/kit/team.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

constexpr int most_threads = 512;

/// `added` is `rms` of a sum. The two must cut and reduce their rows alike, so that they give the same bits.
enum class Kind : std::uint8_t { rms, layer, l2, gated, added };

/// Packs of each row that a thread holds. Four loads in flight hide the latency of memory. Backward has two rows or
/// three, and the gated forward has two.
template <Kind K>
constexpr int forward_slots = K == Kind::gated ? 2 : 4;
constexpr int backward_slots = 2;

struct Problem {
  Index rows, cols;
  Team team;
  float eps, per_col;  ///< 1 / cols, or 1 where the squares are summed.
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

/// A thread's share of one row. If nothing reads it, the compiler drops its loads.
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

/// The intrinsic keeps a product that made `a` from joining the sum unrounded.
template <class T, int N>
__device__ Pack<T, N> add_packs(const Pack<T, N>& a, const Pack<T, N>& b) {
  return make_pack<T, N>([&](int i) { return __fadd_rn(a[i], b[i]); });
}

/// The rounded sum of two rows, which it stores.
template <class T, int N, int Slots>
__device__ Row<T, N, Slots> stored_sum(const Share<N, Slots>& share, Row<T, N, Slots> a, const Row<T, N, Slots>& b,
                                       T* to) {
  share.for_each([&](int slot, Index column) {
    const auto sum = add_packs(a(slot, column), b(slot, column));
    if (slot < Slots) a.held[slot] = sum;
    store_whole(to + column, sum);
  });
  a.data = to;
  return a;
}

/// The L2 norm has no parameters, and the layer norm may lack either.
template <Kind K, int N, class T>
__device__ Pack<T, N> load_or(float absent, const T* parameter, Index column) {
  const bool lacks = K == Kind::l2 || (K == Kind::layer && !parameter);
  return lacks ? make_pack<T, N>([&](int) { return absent; }) : Pack<T, N>::load(parameter + column);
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

/// `others` are the gates, or what is added to x.
template <class T, int N, Kind K, bool Centered = K == Kind::layer>
__global__ void __launch_bounds__(most_threads, 2)
    norm_forward(Problem problem, const T* __restrict__ xs, const T* __restrict__ others, const T* __restrict__ weight,
                 const T* __restrict__ bias, T* __restrict__ y, T* sum) {
  const Index row = problem.team.index(), start = row * problem.cols;
  const Share<N, forward_slots<K>> share(problem, row < problem.rows);
  const Row given(share, xs + start), other(share, (K == Kind::gated || K == Kind::added ? others : xs) + start);
  const Row x = K == Kind::added ? stored_sum(share, given, other, sum + start) : given;
  const float center = center_of<Centered>(x, share, problem);
  Sums<1> squares{};
  share.for_each([&](int slot, Index column) {
    const auto values = x(slot, column);
#pragma unroll
    for (int i = 0; i < N; ++i) squares.of[0] += (values[i] - center) * (values[i] - center);
  });
  const float scale = rsqrtf(squares.over(problem.team).of[0] * problem.per_col + problem.eps);
  share.for_each([&](int slot, Index column) {
    const auto values = x(slot, column), w = load_or<K, N>(1, weight, column);
    const auto b = Centered ? load_or<K, N>(0, bias, column) : w, z = other(slot, column);
    const auto result = make_pack<T, N>([&](int i) {
      const float scaled = (values[i] - center) * scale * w[i];
      if (K == Kind::gated) return scaled * fast_sigmoid(z[i]);
      return Centered ? scaled + b[i] : scaled;
    });
    store_whole(y + start + column, result);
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

/// A second set of sums, or a gate, leaves registers for only one block.
constexpr int backward_blocks(Kind kind, int pack) {
  return (kind == Kind::layer || kind == Kind::gated) && pack > 1 ? 1 : 2;
}

/// With c = x - center and h = dy weight: dx = scale (h - mean(h) - c scale^2 mean(h c)), without mean(h) if the norm
/// is not centred. `others` are the gates, which scale dy first; or a sum's own cotangent, if it has one, which is
/// added to the rounded dx. The blocks are persistent, so that the parameters' partial sums are few; `teams` counts
/// those of the whole grid.
template <class T, int N, Kind K, bool Centered = K == Kind::layer>
__global__ void __launch_bounds__(most_threads, blocks_to_fit(backward_blocks(K, N), 1))
    norm_backward(Problem problem, int teams, const T* __restrict__ xs, const T* __restrict__ others,
                  const T* __restrict__ weight, const T* __restrict__ dy, T* __restrict__ dx, T* __restrict__ dgate,
                  float* dweights, float* dbiases) {
  BlockSums<N, backward_slots> dweight(problem, K == Kind::l2 ? nullptr : dweights),
      dbias(problem, Centered ? dbiases : nullptr);
  // A block goes on for as long as its first team has a row.
  const int later_teams = most_threads / problem.team.size - 1;
  for (Index row = problem.team.index(); (row & ~Index{later_teams}) < problem.rows; row += teams) {
    const Index start = row * problem.cols;
    const Share<N, backward_slots> share(problem, row < problem.rows);
    const bool reads_other = K == Kind::gated || (K == Kind::added && others);
    const Row x(share, xs + start), cotangent(share, dy + start), gate(share, (K == Kind::gated ? others : xs) + start);
    const auto gated_cotangent = [&](int slot, Index column) {
      const auto g = cotangent(slot, column);
      if constexpr (K == Kind::gated) {
        const auto z = gate(slot, column);
        return make_pack<float, N>([&](int i) { return g[i] * Logistic(z[i]).value(); });
      } else {
        return g;
      }
    };
    // Memory would idle while this block computes, if it is alone, or if rows such as 768 leave many slots empty.
    // The sum's cotangent waits in L2 too, since there are no registers to hold it.
    if (backward_blocks(K, N) == 1 || K == Kind::added || (N > 1 && problem.cols < backward_slots * share.step)) {
      const Index next = row + teams;
      Share<N, backward_slots>(problem, next < problem.rows).for_each_held([&](int /*slot*/, Index column) {
        ptx::prefetch(xs + next * problem.cols + column);
        ptx::prefetch(dy + next * problem.cols + column);
        if (reads_other) ptx::prefetch(others + next * problem.cols + column);
      });
    }
    const float center = center_of<Centered>(x, share, problem);

    Sums<Centered ? 3 : 2> sums{};  // of c^2, h c and h
    share.for_each([&](int slot, Index column) {
      const auto values = x(slot, column), w = load_or<K, N>(1, weight, column);
      const auto g = gated_cotangent(slot, column);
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
      const auto values = x(slot, column), w = load_or<K, N>(1, weight, column);
      const auto g = gated_cotangent(slot, column);
      const auto unit = [&](int i) { return (values[i] - center) * scale; };
      dweight.add(slot, column, [&](int i) { return g[i] * unit(i); });
      if (Centered) dbias.add(slot, column, [&](int i) { return static_cast<float>(g[i]); });
      auto result = make_pack<T, N>([&](int i) { return scale * __fmaf_rn(-unit(i), slope, g[i] * w[i] - mean_h); });
      if (K == Kind::added && reads_other) result = add_packs(result, Pack<T, N>::load(others + start + column));
      if (dx) store_whole(dx + start + column, result);
      if (K != Kind::gated || !dgate) return;
      const auto z = gate(slot, column);
      store_whole(dgate + start + column,
                  make_pack<T, N>([&](int i) { return g[i] * Logistic(z[i]).complement() * unit(i) * w[i]; }));
    });
  }
  dweight.store(problem);
  dbias.store(problem);
}

/// Calls `f.operator()<T, N>(problem)`.
template <Kind K, class F>
void with_problem(const Tensor& x, double eps, int slots, const F& f) {
  if (x.cols() == 0) return;
  with_row_packs(x.dtype(), x.cols(), [&]<class T, int N>() {
    f.template operator()<T, N>(Problem{x.rows(), x.cols(), Team::for_row(x.cols() / N, slots, most_threads),
                                        static_cast<float>(eps), K == Kind::l2 ? 1 : 1 / static_cast<float>(x.cols())});
  });
}

template <Kind K>
void normalize(Stream stream, const Field& x, const Field& other, const Field& weight, const Field& bias, double eps,
               const Buffer& y, const Buffer& sum = {}) {
  with_problem<K>(x, eps, forward_slots<K>, [&]<class T, int N>(const Problem& problem) {
    launch(norm_forward<T, N, K>, problem.team.grid(problem.rows, 128), stream, problem, x.data<T>(), other.data<T>(),
           weight.data<T>(), bias.data<T>(), y.data<T>(), sum.data<T>());
  });
}

template <Kind K>
void pull_back(Stream stream, const Field& x, const Field& other, const Field& weight, const Field& bias, double eps,
               const Tensor& dy) {
  with_problem<K>(x, eps, backward_slots, [&]<class T, int N>(const Problem& problem) {
    Grid grid = problem.team.grid(problem.rows, most_threads);
    grid.blocks = std::min<Index>(grid.blocks, sm_count() * backward_blocks(K, N));
    const int teams = static_cast<int>(grid.blocks) * (most_threads / problem.team.size);
    const Shape by_block{grid.blocks, problem.cols};
    const PartialSums dweights(weight.grad, by_block), dbiases(bias.grad, by_block);
    launch(norm_backward<T, N, K>, grid, stream, problem, teams, x.data<T>(), other.data<T>(), weight.data<T>(),
           dy.data<T>(), x.grad.data<T>(), other.grad.data<T>(), dweights.data(), dbiases.data());
    dweights.add_up(stream);
    dbiases.add_up(stream);
  });
}

}  // namespace

void RmsNorm::cuda(Stream stream) { normalize<Kind::rms>(stream, x, {}, weight, {}, eps, y); }

void RmsNorm::cuda_vjp(Stream stream) { pull_back<Kind::rms>(stream, x, {}, weight, {}, eps, y.grad); }

void AddRmsNorm::cuda(Stream stream) { normalize<Kind::added>(stream, x, residual, weight, {}, eps, y, sum); }

void AddRmsNorm::cuda_vjp(Stream stream) {
  Field total, cotangent;
  total.set(sum);
  cotangent.set(sum.grad);
  total.grad = x.wants_grad() || residual.wants_grad() ? empty(sum.shape(), sum.options()) : Tensor();
  pull_back<Kind::added>(stream, total, cotangent, weight, {}, eps, y.grad);
  if (x.wants_grad()) x.grad = total.grad;
  if (residual.wants_grad()) residual.grad = total.grad;
}

void LayerNorm::cuda(Stream stream) { normalize<Kind::layer>(stream, x, {}, weight, bias, eps, y); }

void LayerNorm::cuda_vjp(Stream stream) { pull_back<Kind::layer>(stream, x, {}, weight, bias, eps, y.grad); }

void L2Norm::cuda(Stream stream) { normalize<Kind::l2>(stream, x, {}, {}, {}, eps, y); }

void L2Norm::cuda_vjp(Stream stream) { pull_back<Kind::l2>(stream, x, {}, {}, {}, eps, y.grad); }

void GatedRmsNorm::cuda(Stream stream) { normalize<Kind::gated>(stream, x, gate, weight, {}, eps, y); }

void GatedRmsNorm::cuda_vjp(Stream stream) { pull_back<Kind::gated>(stream, x, gate, weight, {}, eps, y.grad); }

}  // namespace pb::ops
