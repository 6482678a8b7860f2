// All the norms, in one pass over memory each way. A team holds its row in registers between the reductions and the
// store. What does not fit, beyond 8,192 bf16 in backward, is read again, from L2.
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/ops/add_rms_norm.h>
#include <pullback/ops/norm.h>
#include <pullback/backends/cuda/kit/logistic.cuh>
#include <pullback/backends/cuda/kit/occupancy.cuh>
#include <pullback/backends/cuda/kit/ptx.cuh>
#include <pullback/backends/cuda/kit/staging.cuh>
#include <pullback/backends/cuda/kit/team.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

constexpr int most_threads = 512;

/// `added` is `rms` of a sum, and `sandwich` also takes `rms` of the sum's second term. The three must cut and reduce
/// their rows alike, so that they give the same bits.
enum class Kind : std::uint8_t { rms, layer, l2, gated, silu_gated, added, sandwich };

constexpr bool is_gated(Kind kind) { return kind == Kind::gated || kind == Kind::silu_gated; }

/// Packs of each row that a thread holds. Four loads in flight hide the latency of memory. Backward has two rows or
/// three, and the gated forward has two.
template <Kind K>
constexpr int forward_slots = is_gated(K) ? 2 : 4;
constexpr int backward_slots = 2;

struct Problem {
  Index rows, cols;
  Team team;
  float eps, per_col;  ///< 1 / cols, or 1 where the squares are summed.
  float offset;        ///< Of the weights: 1, or -0, which changes no bit.
  bool wide_weight;
  Index gate_run, gate_stride;  ///< The gates lie in dense runs of this many rows, which start this far apart.

  __device__ Index gate_start(Index row) const {
    const Index run = row < gate_run ? 0 : row / gate_run;
    return run * gate_stride + (row - run * gate_run) * cols;
  }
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
  __device__ explicit Row(const T* data) : data(data) {}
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

template <class T, int N>
__device__ Pack<T, N> scale_pack(const Pack<T, N>& a, float factor) {
  return make_pack<T, N>([&](int i) { return __fmul_rn(a[i], factor); });
}

/// The row of `f(slot, column)`, which it stores.
template <class T, int N, int Slots, class F>
__device__ Row<T, N, Slots> stored(const Share<N, Slots>& share, T* to, F f) {
  Row<T, N, Slots> row(to);
  share.for_each([&](int slot, Index column) {
    const Pack<T, N> made = f(slot, column);
    if (slot < Slots) row.held[slot] = made;
    store_whole(to + column, made);
  });
  return row;
}

/// The L2 norm has no parameters, and the layer norm may lack either.
template <Kind K, int N, class T>
__device__ Pack<T, N> load_or(float absent, const T* parameter, Index column) {
  const bool lacks = K == Kind::l2 || (K == Kind::layer && !parameter);
  return lacks ? make_pack<T, N>([&](int) { return absent; }) : Pack<T, N>::load(parameter + column);
}

/// The factors that a norm's weight stands for.
template <Kind K, int N, class T>
__device__ Pack<float, N> load_weight(const Problem& problem, const T* weight, Index column) {
  if (is_gated(K) && !std::is_same_v<T, float> && problem.wide_weight)
    return Pack<float, N>::load(reinterpret_cast<const float*>(weight) + column);
  constexpr bool has_offset = K == Kind::rms || K == Kind::added || K == Kind::sandwich;
  const auto w = load_or<K, N>(1, weight, column);
  return make_pack<float, N>([&](int i) { return has_offset ? w[i] + problem.offset : static_cast<float>(w[i]); });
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

/// What normalises x - center.
template <class T, int N, int Slots>
__device__ float scale_of(const Row<T, N, Slots>& x, float center, const Share<N, Slots>& share,
                          const Problem& problem) {
  Sums<1> squares{};
  share.for_each([&](int slot, Index column) {
    const auto values = x(slot, column);
#pragma unroll
    for (int i = 0; i < N; ++i) squares.of[0] += (values[i] - center) * (values[i] - center);
  });
  return rsqrtf(squares.over(problem.team).of[0] * problem.per_col + problem.eps);
}

/// `others` are the gates, or what is added to x. `second` is the bias, or the weight of the norm of `others`.
/// `sandwich` stops at the sum if `y` is null.
template <class T, int N, Kind K, bool Centered = K == Kind::layer>
__global__ void __launch_bounds__(most_threads, blocks_to_fit(2, K == Kind::sandwich ? 1 : 2))
    norm_forward(Problem problem, const T* __restrict__ xs, const T* __restrict__ others, const T* __restrict__ weight,
                 const T* __restrict__ second, const T* __restrict__ sum_scale, T* __restrict__ y, T* sum) {
  constexpr bool adds = K == Kind::added || K == Kind::sandwich;
  const Index row = problem.team.index(), start = row * problem.cols;
  const Share<N, forward_slots<K>> share(problem, row < problem.rows);
  Row x(share, xs + start);
  const Row other(share, is_gated(K) ? others + problem.gate_start(row) : (adds ? others : xs) + start);
  if constexpr (K == Kind::added) {
    x = stored(share, sum + start,
               [&](int slot, Index column) { return add_packs(x(slot, column), other(slot, column)); });
  } else if constexpr (K == Kind::sandwich) {
    const float factor = sum_scale ? static_cast<float>(*sum_scale) : 1, scale = scale_of(other, 0, share, problem);
    x = stored(share, sum + start, [&](int slot, Index column) {
      const auto values = other(slot, column);
      const auto w = load_weight<K, N>(problem, second, column);
      const auto term = make_pack<T, N>([&](int i) { return values[i] * scale * w[i]; });
      return scale_pack(add_packs(x(slot, column), term), factor);
    });
    if (!y) return;
  }
  const float center = center_of<Centered>(x, share, problem), scale = scale_of(x, center, share, problem);
  share.for_each([&](int slot, Index column) {
    const auto values = x(slot, column);
    const auto w = load_weight<K, N>(problem, weight, column);
    const auto b = Centered ? load_or<K, N>(0, second, column) : values, z = other(slot, column);
    const auto result = make_pack<T, N>([&](int i) {
      const float scaled = (values[i] - center) * scale * w[i];
      if (K == Kind::gated) return scaled * fast_sigmoid(z[i]);
      if (K == Kind::silu_gated) return scaled * fast_sigmoid(z[i]) * z[i];
      return Centered ? scaled + b[i] : scaled;
    });
    store_whole(y + start + column, result);
  });
}

/// The shared memory of the backward kernels, with room for each thread's share of three rows.
template <class T, int N>
struct StagedRows {
  /// Starts to copy a held pack of row `number` of the three.
  __device__ void fetch(int number, int slot, const T* from) { packs.fetch(number * backward_slots + slot, from); }
  __device__ Pack<T, N> pack(int number, const T* row, int slot, Index column) const {
    return slot < backward_slots ? packs[number * backward_slots + slot] : Pack<T, N>::load(row + column);
  }
  __device__ Row<T, N, backward_slots> take(int number, const Share<N, backward_slots>& share, const T* row) const {
    Row<T, N, backward_slots> taken(row);
    share.for_each_held([&](int slot, Index column) { taken.held[slot] = pack(number, row, slot, column); });
    return taken;
  }

  Staging<T, N, 3 * backward_slots, most_threads> packs;
};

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

  /// Adds up the block's teams, in order, where the `StagedRows` were.
  __device__ void store(const Problem& problem) const {
    if (!sums) return;
    float* staged = ptx::shared_memory<float[most_threads * N]>();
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

/// The VJP of one row's norm. With c = x - center and h = dy weight: dx = scale (h - mean(h) - c scale^2 mean(h c)),
/// without mean(h) if the norm is not centred. `dy(slot, column)` gives a pack.
template <Kind K, class T, int N, class Cotangent>
struct RowVjp {
  static constexpr bool centered = K == Kind::layer;

  __device__ RowVjp(const Problem& problem, const Share<N, backward_slots>& share, const Row<T, N, backward_slots>& x,
                    const T* weight, Cotangent dy)
      : problem(problem), x(x), weight(weight), dy(dy), center(center_of<centered>(x, share, problem)) {
    Sums<centered ? 3 : 2> sums{};  // of c^2, h c and h
    share.for_each([&](int slot, Index column) {
      const auto values = x(slot, column);
      const auto w = load_weight<K, N>(problem, weight, column);
      const auto g = dy(slot, column);
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float c = values[i] - center, h = g[i] * w[i];
        sums.of[0] += c * c;
        sums.of[1] += h * c;
        if constexpr (centered) sums.of[2] += h;
      }
    });
    sums = sums.over(problem.team);
    scale = rsqrtf(sums.of[0] * problem.per_col + problem.eps);
    slope = sums.of[1] * problem.per_col * scale;
    if constexpr (centered) mean_h = sums.of[2] * problem.per_col;
  }

  __device__ float unit(float value) const { return (value - center) * scale; }

  /// A pack of dx. It adds that pack's terms to `dweight`.
  __device__ Pack<T, N> operator()(int slot, Index column, BlockSums<N, backward_slots>& dweight) const {
    const auto values = x(slot, column);
    const auto w = load_weight<K, N>(problem, weight, column);
    const auto g = dy(slot, column);
    dweight.add(slot, column, [&](int i) { return g[i] * unit(values[i]); });
    return make_pack<T, N>([&](int i) { return scale * __fmaf_rn(-unit(values[i]), slope, g[i] * w[i] - mean_h); });
  }

  const Problem& problem;
  const Row<T, N, backward_slots>& x;
  const T* weight;
  Cotangent dy;
  float center, scale = 0, slope = 0, mean_h = 0;
};

/// The VJP of y = u gate(z): `du` is the cotangent of u, and `slope` times u is that of z.
template <Kind K, int N>
struct GateVjp {
  GateVjp() = default;
  template <class T>
  __device__ GateVjp(const Pack<T, N>& dy, const Pack<T, N>& z) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Logistic sigmoid(z[i]);
      const float scaled = dy[i] * sigmoid.value();
      du[i] = K == Kind::silu_gated ? scaled * z[i] : scaled;
      slope[i] = scaled * (K == Kind::silu_gated ? fmaf(z[i], sigmoid.complement(), 1) : sigmoid.complement());
    }
  }

  Pack<float, N> du{}, slope{};
};

/// A second set of sums, or a gate, leaves registers for only one block.
constexpr int backward_blocks(Kind kind, int pack) {
  return (kind == Kind::layer || is_gated(kind)) && pack > 1 ? 1 : 2;
}

/// A block goes on for as long as its first team has a row.
__device__ bool block_has_row(const Problem& problem, Index row) {
  return (row & ~Index{most_threads / problem.team.size - 1}) < problem.rows;
}

/// `others` are the gates, which scale dy first; or a sum's own cotangent, if it has one, which is added to the rounded
/// dx. The blocks are persistent, so that the parameters' partial sums are few; `teams` counts those of the whole grid.
/// While a team works on one row, its next is on the way to shared memory.
template <class T, int N, Kind K, bool Centered = K == Kind::layer>
__global__ void __launch_bounds__(most_threads, blocks_to_fit(backward_blocks(K, N), 1))
    norm_backward(Problem problem, int teams, const T* __restrict__ xs, const T* __restrict__ others,
                  const T* __restrict__ weight, const T* __restrict__ dy, T* __restrict__ dx, T* __restrict__ dgate,
                  float* dweights, float* dbiases) {
  BlockSums<N, backward_slots> dweight(problem, K == Kind::l2 ? nullptr : dweights),
      dbias(problem, Centered ? dbiases : nullptr);
  auto& staged = ptx::shared_memory<StagedRows<T, N>>();
  const bool adds = K == Kind::added && others;
  const auto fetch = [&](Index row) {
    const Index start = row * problem.cols, gates = is_gated(K) ? problem.gate_start(row) : 0;
    Share<N, backward_slots>(problem, row < problem.rows).for_each_held([&](int slot, Index column) {
      staged.fetch(0, slot, xs + (start + column));
      staged.fetch(1, slot, dy + (start + column));
      if (is_gated(K)) staged.fetch(2, slot, others + (gates + column));
    });
    ptx::commit_copies();
  };
  fetch(problem.team.index());
  for (Index row = problem.team.index(); block_has_row(problem, row); row += teams) {
    const Index start = row * problem.cols;
    const Share<N, backward_slots> share(problem, row < problem.rows);
    // There are no registers to hold the sum's cotangent, so it stays in shared memory until it is added.
    if (adds) share.for_each_held([&](int slot, Index column) { staged.fetch(2, slot, others + (start + column)); });
    ptx::commit_copies();
    ptx::wait_for_groups<1>();
    const auto x = staged.take(0, share, xs + start), cotangent = staged.take(1, share, dy + start);
    const auto gate = is_gated(K) ? staged.take(2, share, others + problem.gate_start(row)) : x;
    fetch(row + teams);

    GateVjp<K, N> held[backward_slots];
    share.for_each_held([&](int slot, Index column) { held[slot] = {cotangent(slot, column), gate(slot, column)}; });
    const auto through_gate = [&](int slot, Index column) {
      return slot < backward_slots ? held[slot] : GateVjp<K, N>(cotangent(slot, column), gate(slot, column));
    };
    const auto gated_cotangent = [&](int slot, Index column) {
      if constexpr (is_gated(K)) {
        return through_gate(slot, column).du;
      } else {
        return cotangent(slot, column);
      }
    };
    const RowVjp<K, T, N, decltype(gated_cotangent)> vjp(problem, share, x, weight, gated_cotangent);
    if (K == Kind::added) ptx::wait_for_groups<1>();
    share.for_each([&](int slot, Index column) {
      auto result = vjp(slot, column, dweight);
      const auto g = cotangent(slot, column), values = x(slot, column);
      if (Centered) dbias.add(slot, column, [&](int i) { return static_cast<float>(g[i]); });
      if (adds) result = add_packs(result, staged.pack(2, others + start, slot, column));
      const auto w = load_weight<K, N>(problem, weight, column), slope = through_gate(slot, column).slope;
      const auto for_gate = make_pack<T, N>([&](int i) { return slope[i] * vjp.unit(values[i]) * w[i]; });
      if (dx) store_whole(dx + start + column, result);
      if (is_gated(K) && dgate) store_whole(dgate + start + column, for_gate);
    });
  }
  dweight.store(problem);
  dbias.store(problem);
}

/// `norm_backward` of the sum, and then of its second term, whose cotangent is dx. `dsum`, `sum_scale` and `dterm` may
/// be null. If `weight` is, the sum has no norm: `dy` is its cotangent, and `sums` is loaded but not used.
template <class T, int N>
__global__ void __launch_bounds__(most_threads, 1)
    sandwich_backward(Problem problem, int teams, const T* __restrict__ sums, const T* __restrict__ terms,
                      const T* __restrict__ weight, const T* __restrict__ term_weight, const T* __restrict__ sum_scale,
                      const T* __restrict__ dy, const T* __restrict__ dsum, T* dx, T* __restrict__ dterm,
                      float* dweights, float* dterm_weights) {
  using HeldRow = Row<T, N, backward_slots>;
  using Vjp = RowVjp<Kind::sandwich, T, N, const HeldRow&>;
  BlockSums<N, backward_slots> dweight(problem, dweights), dterm_weight(problem, dterm_weights);
  const float factor = sum_scale ? static_cast<float>(*sum_scale) : 1;
  for (Index row = problem.team.index(); block_has_row(problem, row); row += teams) {
    const Index start = row * problem.cols, next = row + teams;
    const Share<N, backward_slots> share(problem, row < problem.rows);
    const HeldRow sum(share, sums + start), cotangent(share, dy + start), term(share, terms + start);
    Share<N, backward_slots>(problem, next < problem.rows).for_each_held([&](int /*slot*/, Index column) {
      ptx::prefetch(sums + next * problem.cols + column);
      ptx::prefetch(dy + next * problem.cols + column);
      ptx::prefetch(terms + next * problem.cols + column);
      if (dsum) ptx::prefetch(dsum + next * problem.cols + column);
    });

    HeldRow through_sum(dx + start);
    if (weight) {
      const Vjp of_sum(problem, share, sum, weight, cotangent);
      through_sum = stored(share, dx + start, [&](int slot, Index column) {
        auto result = of_sum(slot, column, dweight);
        if (dsum) result = add_packs(result, Pack<T, N>::load(dsum + start + column));
        return scale_pack(result, factor);
      });
    } else {
      through_sum = stored(share, dx + start,
                           [&](int slot, Index column) { return scale_pack(cotangent(slot, column), factor); });
    }
    const Vjp of_term(problem, share, term, term_weight, through_sum);
    share.for_each([&](int slot, Index column) {
      const auto result = of_term(slot, column, dterm_weight);
      if (dterm) store_whole(dterm + start + column, result);
    });
  }
  dweight.store(problem);
  dterm_weight.store(problem);
}

/// One call of any norm. The members are named as `norm_forward` names them.
struct NormCall {
  const Field &x, &other, &weight, &second;
  double eps;
  bool zero_centered = false;
};

/// The gates as a matrix whose rows are dense, aligned and made of whole rows of the norm: a view if possible.
Tensor gate_runs(const Tensor& gate) {
  Index run = 1;
  for (int axis = gate.rank() - 1; axis >= 0 && (gate.stride(axis) == run || gate.size(axis) == 1); --axis)
    run *= gate.size(axis);
  if (run >= gate.cols()) {
    Tensor runs = gate.reshaped({gate.numel() / run, run});
    if (runs.is_aligned() && runs.stride(0) * size_of(gate.dtype()) % 16 == 0) return runs;
  }
  return gate.dense().reshaped({1, gate.numel()});
}

/// Calls `f.operator()<T, N>(problem, others, weight)`.
template <Kind K, class F>
void with_problem(const NormCall& c, int slots, const F& f) {
  const Index cols = c.x.cols();
  if (cols == 0) return;
  const bool has_gates = is_gated(K) && c.x.rows() > 0;
  const Tensor others = has_gates ? gate_runs(c.other) : Tensor(c.other);
  const bool wide_weight = is_gated(K) && c.weight.dtype() != c.x.dtype();
  with_row_packs(c.x.dtype(), cols, [&]<class T, int N>() {
    const Problem problem{.rows = c.x.rows(),
                          .cols = cols,
                          .team = Team::for_row(cols / N, slots, most_threads),
                          .eps = static_cast<float>(c.eps),
                          .per_col = K == Kind::l2 ? 1 : 1 / static_cast<float>(cols),
                          .offset = c.zero_centered ? 1 : -0.0F,
                          .wide_weight = wide_weight,
                          .gate_run = has_gates ? others.cols() / cols : 1,
                          .gate_stride = has_gates ? others.stride(0) : 0};
    const T* weight = wide_weight ? reinterpret_cast<const T*>(c.weight.data<float>()) : c.weight.data<T>();
    f.template operator()<T, N>(problem, others.data<T>(), weight);
  });
}

template <Kind K>
void normalize(Stream stream, const NormCall& c, const Buffer& y, const Buffer& sum = {},
               const Tensor& sum_scale = {}) {
  with_problem<K>(c, forward_slots<K>, [&]<class T, int N>(const Problem& problem, const T* others, const T* weight) {
    launch(norm_forward<T, N, K>, problem.team.grid(problem.rows, 128), stream, problem, c.x.data<T>(), others, weight,
           c.second.data<T>(), sum_scale.data<T>(), y.data<T>(), sum.data<T>());
  });
}

/// Calls `run.operator()<T, N>(problem, grid, teams, others, weight, dweights, dseconds)`, and adds up those two.
template <Kind K, class F>
void with_backward_grid(Stream stream, const NormCall& c, const F& run) {
  with_problem<K>(c, backward_slots, [&]<class T, int N>(const Problem& problem, const T* others, const T* weight) {
    Grid grid = problem.team.grid(problem.rows, most_threads);
    // `sandwich` takes the grid of `rms`, in two waves, so that the weights' gradients are summed in the same order.
    grid.blocks = std::min<Index>(grid.blocks, sm_count() * backward_blocks(K, N));
    grid.shared_bytes = sizeof(StagedRows<T, N>);
    const int teams = static_cast<int>(grid.blocks) * (most_threads / problem.team.size);
    const Shape by_block{grid.blocks, problem.cols};
    const PartialSums dweights(c.weight.grad, by_block), dseconds(c.second.grad, by_block);
    run.template operator()<T, N>(problem, grid, teams, others, weight, dweights.data(), dseconds.data());
    dweights.add_up(stream);
    dseconds.add_up(stream);
  });
}

template <Kind K>
void pull_back(Stream stream, const NormCall& c, const Tensor& dy) {
  with_backward_grid<K>(stream, c,
                        [&]<class T, int N>(const Problem& problem, Grid grid, int teams, const T* others,
                                            const T* weight, float* dweights, float* dbiases) {
                          launch(norm_backward<T, N, K>, grid, stream, problem, teams, c.x.data<T>(), others, weight,
                                 dy.data<T>(), c.x.grad.data<T>(), c.other.grad.data<T>(), dweights, dbiases);
                        });
}

}  // namespace

void RmsNorm::cuda(Stream stream) {
  if (!residual.defined()) return normalize<Kind::rms>(stream, {x, {}, weight, {}, eps, zero_centered}, y);
  normalize<Kind::sandwich>(stream, {residual, x, {}, weight, eps, zero_centered}, /*y=*/{}, /*sum=*/y, scale);
}

void RmsNorm::cuda_vjp(Stream stream) {
  if (!scale.defined()) {
    if (residual.wants_grad()) residual.grad = y.grad;
    return pull_back<Kind::rms>(stream, {x, {}, weight, {}, eps, zero_centered}, y.grad);
  }
  const Buffer scaled = empty(x.shape(), x.options());
  if (residual.wants_grad()) residual.grad = scaled;
  with_backward_grid<Kind::sandwich>(
      stream, {x, {}, {}, weight, eps, zero_centered},
      [&]<class T, int N>(const Problem& problem, Grid grid, int teams, const T* no_dsum, const T* no_weight,
                          float* no_dweights, float* dweights) {
        const T* dy = y.grad.data<T>();  // also in place of the sums, whose loads then cost no memory traffic
        launch(sandwich_backward<T, N>, grid, stream, problem, teams, dy, x.data<T>(), no_weight, weight.data<T>(),
               scale.data<T>(), dy, no_dsum, scaled.data<T>(), x.grad.data<T>(), no_dweights, dweights);
      });
}

bool AddRmsNorm::cuda_applies() const { return residual_weight.defined() || !scale.defined(); }

void AddRmsNorm::cuda(Stream stream) {
  const NormCall c{x, residual, weight, residual_weight, eps, zero_centered};
  if (!residual_weight.defined()) return normalize<Kind::added>(stream, c, y, sum);
  kept = residual.detached();
  normalize<Kind::sandwich>(stream, c, y, sum, scale);
}

void AddRmsNorm::cuda_vjp(Stream stream) {
  const auto room = [&](bool wanted) { return wanted ? empty(sum.shape(), sum.options()) : Tensor(); };
  Field total, cotangent;
  total.set(sum);
  cotangent.set(sum.grad);
  total.grad = room(x.wants_grad() || residual.wants_grad() || residual_weight.defined());
  if (x.wants_grad()) x.grad = total.grad;
  const NormCall c{total, cotangent, weight, residual_weight, eps, zero_centered};
  if (!residual_weight.defined()) {
    if (residual.wants_grad()) residual.grad = total.grad;
    return pull_back<Kind::added>(stream, c, y.grad);
  }
  residual.grad = room(residual.wants_grad());
  with_backward_grid<Kind::sandwich>(stream, c,
                                     [&]<class T, int N>(const Problem& problem, Grid grid, int teams, const T* dsum,
                                                         const T* of_sum, float* dweights, float* dresidual_weights) {
                                       launch(sandwich_backward<T, N>, grid, stream, problem, teams, sum.data<T>(),
                                              kept.data<T>(), of_sum, residual_weight.data<T>(), scale.data<T>(),
                                              y.grad.data<T>(), dsum, total.grad.data<T>(), residual.grad.data<T>(),
                                              dweights, dresidual_weights);
                                     });
}

// x has a view among the outputs, so it comes with any strides.
void BranchRmsNorm::cuda(Stream stream) {
  Field rows;
  rows.set(x.dense());
  normalize<Kind::rms>(stream, {rows, {}, weight, {}, eps, zero_centered}, y);
  skip = x.detached();
}

void BranchRmsNorm::cuda_vjp(Stream stream) {
  Field rows = x, cotangent;
  rows.set(x.dense());
  if (skip.grad.defined()) cotangent.set(skip.grad.dense());
  pull_back<Kind::added>(stream, {rows, cotangent, weight, {}, eps, zero_centered}, y.grad);
}

void LayerNorm::cuda(Stream stream) { normalize<Kind::layer>(stream, {x, {}, weight, bias, eps}, y); }

void LayerNorm::cuda_vjp(Stream stream) { pull_back<Kind::layer>(stream, {x, {}, weight, bias, eps}, y.grad); }

void L2Norm::cuda(Stream stream) { normalize<Kind::l2>(stream, {x, {}, {}, {}, eps}, y); }

void L2Norm::cuda_vjp(Stream stream) { pull_back<Kind::l2>(stream, {x, {}, {}, {}, eps}, y.grad); }

void GatedRmsNorm::cuda(Stream stream) {
  const Field absent;
  const NormCall c{x, gate, weight, absent, eps};
  silu ? normalize<Kind::silu_gated>(stream, c, y) : normalize<Kind::gated>(stream, c, y);
}

void GatedRmsNorm::cuda_vjp(Stream stream) {
  const Field absent;
  const NormCall c{x, gate, weight, absent, eps};
  silu ? pull_back<Kind::silu_gated>(stream, c, y.grad) : pull_back<Kind::gated>(stream, c, y.grad);
}

}  // namespace pb::ops
