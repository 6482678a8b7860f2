// split_rope, in one pass over memory each way.
//
// A team, which is at most a warp, takes a few heads of one token, so that it reads its row of the tables once and has
// several loads in flight. Of each head a thread holds two packs that make whole pairs, or two that do not turn.
// Values are rounded wherever the separate ops would round them.
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/ops/split_rope.h>

#include <pullback/backends/cuda/kit/occupancy.cuh>
#include <pullback/backends/cuda/kit/team.cuh>
#include <pullback/backends/cuda/ops/rotary.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

constexpr int block_threads = 128;
/// As many as leave the norms' VJP its registers.
constexpr int resident_blocks = 3;

/// The norms' VJP holds x too, and its sums for the weights.
constexpr int heads_per_team(Pass pass, bool normed) { return pass == Pass::vjp && normed ? 2 : 4; }

/// `extended` adds to `normed` the gates, the values' norm, keys as values and weights of 1 + w, for which the other
/// forms pay nothing.
enum class Form : std::uint8_t { plain, normed, extended };

/// Heads are numbered in the order q, k, v, gate. There are none of v if the keys are the values.
template <class T, Form F>
struct Problem {
  static constexpr bool extended = F == Form::extended;

  RotaryTables tables;
  const T *q_norm, *k_norm;
  float eps;
  Index tokens, length;  ///< Of the whole batch, and of one row.
  int heads, kv_heads, size;
  Team team;
  int token_teams;
  int value_heads, gate_heads;
  float offset;  ///< Of the weights.
  bool value_norm;

  __device__ int first_gate() const { return heads + kv_heads + value_heads; }
  __device__ int all_heads() const { return extended ? first_gate() + gate_heads : heads + 2 * kv_heads; }
  __device__ bool has(Index token, int head) const { return token < tokens && head < all_heads(); }
  __device__ bool rotates(int head) const { return head < heads + kv_heads; }
  __device__ bool normalizes(int head) const { return extended && value_norm ? head < first_gate() : rotates(head); }
  /// Whether any team of the warp does, all of which must call. Only gates are many enough to pay for the vote.
  __device__ bool warp_normalizes(int head) const { return !extended || __any_sync(~0U, normalizes(head)); }
  __device__ bool is_also_value(int head) const {
    return extended && value_heads == 0 && head >= heads && rotates(head);
  }
  __device__ const T* weight(int head) const { return head < heads ? q_norm : k_norm; }
  /// What a channel of `weight(head)` stands for.
  __device__ float factor(int head, float w) const {
    if constexpr (extended) return rotates(head) ? w + offset : 1;
    return w;
  }
  __device__ float scale(float squares) const { return rsqrtf(squares / size + eps); }

  /// A head's first channel in the stacked tensor, and in whichever of q, k, v and the gate has it.
  __device__ Index stacked(Index token, int head) const {
    int place = head;
    if (extended && gate_heads > 0)
      place = head < heads ? 2 * head : head < first_gate() ? head + heads : 2 * (head - first_gate()) + 1;
    return (token * all_heads() + place) * size;
  }
  template <class U>
  __device__ U* apart(Index token, int head, U* q, U* k, U* v, U* gate) const {
    if (head < heads) return q + (token * heads + head) * size;
    if (extended && head >= first_gate()) return gate + (token * heads + head - first_gate()) * size;
    return (rotates(head) ? k : v) + (token * kv_heads + head - heads - (rotates(head) ? 0 : kv_heads)) * size;
  }
  /// The first channel in v of a key that `is_also_value`.
  __device__ Index as_value(Index token, int head) const { return (token * kv_heads + head - heads) * size; }
};

/// The channels that one thread has of any head. It reads zeros for those that it lacks.
template <class T, RopeStyle Style>
struct Share {
  static constexpr int pack = pack_size<T>, count = 2 * pack;
  using Values = Pairs<T, pack, Style>;

  template <Form F>
  __device__ explicit Share(const Problem<T, F>& p)
      : pair(p.team.rank() * pack),
        turns(pair < p.tables.pairs),
        first(turns ? Values::channel(0, pair, p.tables.pairs) : p.tables.pairs + pair),
        second(turns ? Values::channel(1, pair, p.tables.pairs) : first + half_of_rest(p)),
        any(turns || first < 2 * p.tables.pairs + half_of_rest(p)),
        both(any && second < p.size) {}

  /// Of the channels that do not turn, in whole packs.
  template <Form F>
  __device__ static int half_of_rest(const Problem<T, F>& p) {
    return (p.size - 2 * static_cast<int>(p.tables.pairs) + count - 1) / count * pack;
  }

  __device__ Values load(const T* head, bool exists = true) const {
    Values values{};
    if (exists && any) values.packs[0] = Pack<T>::load(head + first);
    if (exists && both) values.packs[1] = Pack<T>::load(head + second);
    return values;
  }
  template <class U>
  __device__ void store(U* head, const Pack<U, pack> (&packs)[2]) const {
    if (any) store_whole(head + first, packs[0]);
    if (both) store_whole(head + second, packs[1]);
  }
  template <Form F>
  __device__ Angles<pack> angles(const Problem<T, F>& p, Index token) const {
    return turns && token < p.tokens ? p.tables.template at<pack>(token, token % p.length, pair) : Angles<pack>{};
  }

  __device__ static float at(const Values& values, int e) { return values.packs[e / pack][e % pack]; }
  template <class F>
  __device__ static Values make(F f) {
    return {make_pack<T, pack>(f), make_pack<T, pack>([&](int e) { return f(pack + e); })};
  }

  int pair;
  bool turns;
  int first, second;
  bool any, both;
};

template <class T, RopeStyle Style, Form F, bool Normed = F != Form::plain>
__global__ void __launch_bounds__(block_threads)
    split_heads(const Problem<T, F> p, const T* __restrict__ xs, T* q, T* k, T* v, T* gate) {
  using S = Share<T, Style>;
  constexpr int held = heads_per_team(Pass::forward, Normed);
  const S share(p);
  const Index token = p.team.index() / p.token_teams;
  const int first_head = static_cast<int>(p.team.index() - token * p.token_teams);

  typename S::Values x[held];
#pragma unroll
  for (int i = 0; i < held; ++i) {
    const int head = first_head + i * p.token_teams;
    x[i] = share.load(xs + p.stacked(token, head), p.has(token, head));
  }
  const auto angles = share.angles(p, token);

#pragma unroll
  for (int i = 0; i < held; ++i) {
    const int head = first_head + i * p.token_teams;
    auto y = x[i];
    if (Normed && p.warp_normalizes(head)) {
      Sums<1> squares{};
#pragma unroll
      for (int e = 0; e < S::count; ++e) squares.of[0] += S::at(y, e) * S::at(y, e);
      const float scale = p.scale(squares.over(p.team).of[0]);
      const auto w = share.load(p.weight(head));
      const auto unit = [&](int e) { return S::at(x[i], e) * scale; };
      if (p.normalizes(head)) y = S::make([&](int e) { return unit(e) * p.factor(head, S::at(w, e)); });
      if (p.is_also_value(head) && p.has(token, head)) share.store(v + p.as_value(token, head), S::make(unit).packs);
    }
    if (p.rotates(head) && share.turns) y = y.template turned<Style>(angles);
    if (p.has(token, head)) share.store(p.apart(token, head, q, k, v, gate), y.packs);
  }
}

/// A norm's weight's gradient over the heads that one warp took, which goes to that warp's row of `all`.
template <class T, RopeStyle Style>
struct WarpSums {
  using S = Share<T, Style>;

  template <Form F>
  __device__ void store(const Problem<T, F>& p, const S& share, float* all) {
    if (!all) return;
    for (int distance = p.team.size; distance < 32; distance *= 2) {
#pragma unroll
      for (int e = 0; e < S::count; ++e) (*this)[e] += shuffle_xor((*this)[e], distance);
    }
    if (threadIdx.x % 32 < p.team.size) share.store(all + thread_index() / 32 * p.size, packs);
  }
  __device__ float& operator[](int e) { return packs[e / S::pack][e % S::pack]; }

  Pack<float, S::pack> packs[2] = {};
};

/// The norms' VJP is that of norm.cu. A grid may be smaller than the problem, so that the weights' partial sums are
/// few.
template <class T, RopeStyle Style, Form F, bool Normed = F != Form::plain>
__global__ void __launch_bounds__(block_threads,
                                  Normed ? blocks_to_fit(resident_blocks, F == Form::extended ? 2 : resident_blocks)
                                         : 5)
    join_heads(const Problem<T, F> p, const T* __restrict__ xs, const T* dq, const T* dk, const T* dv, const T* dgate,
               T* __restrict__ dx, float* dq_norms, float* dk_norms) {
  using S = Share<T, Style>;
  constexpr int held = heads_per_team(Pass::vjp, Normed);
  const S share(p);
  WarpSums<T, Style> dq_norm, dk_norm;
  const Index teams = Index{gridDim.x} * (block_threads / p.team.size), later_teams = 32 / p.team.size - 1;
  // A warp goes on for as long as its first team has a token.
  for (Index job = p.team.index(); (job & ~later_teams) < p.tokens * p.token_teams; job += teams) {
    const Index token = job / p.token_teams;
    const int first_head = static_cast<int>(job - token * p.token_teams);
    typename S::Values x[held], cotangent[held];
#pragma unroll
    for (int i = 0; i < held; ++i) {
      const int head = first_head + i * p.token_teams;
      cotangent[i] = share.load(p.apart(token, head, dq, dk, dv, dgate), p.has(token, head));
      if (Normed) x[i] = share.load(xs + p.stacked(token, head), p.has(token, head) && p.normalizes(head));
    }
    const auto angles = share.angles(p, token);

#pragma unroll
    for (int i = 0; i < held; ++i) {
      const int head = first_head + i * p.token_teams;
      auto g = cotangent[i];
      if (p.rotates(head) && share.turns) g = g.template turned<Style>(angles);
      if (Normed && p.warp_normalizes(head)) {
        const auto w = share.load(p.weight(head));
        // A key that is also a value has one norm, with a cotangent from each.
        const auto of_value = share.load(dv + p.as_value(token, head), p.is_also_value(head) && p.has(token, head));
        const auto dunit = [&](int e) {
          const float own = S::at(g, e) * p.factor(head, S::at(w, e));
          return F == Form::extended ? own + S::at(of_value, e) : own;
        };
        Sums<2> sums{};
#pragma unroll
        for (int e = 0; e < S::count; ++e) {
          sums.of[0] += S::at(x[i], e) * S::at(x[i], e);
          sums.of[1] += dunit(e) * S::at(x[i], e);
        }
        sums = sums.over(p.team);
        if (p.has(token, head) && p.normalizes(head)) {
          const float scale = p.scale(sums.of[0]), slope = sums.of[1] / p.size * scale;
          const auto unit = [&](int e) { return S::at(x[i], e) * scale; };
#pragma unroll
          for (int e = 0; e < S::count; ++e) {
            if (head < p.heads) dq_norm[e] += S::at(g, e) * unit(e);
            if (head >= p.heads && (F != Form::extended || p.rotates(head))) dk_norm[e] += S::at(g, e) * unit(e);
          }
          g = S::make([&](int e) { return scale * (dunit(e) - unit(e) * slope); });
        }
      }
      if (dx && p.has(token, head)) share.store(dx + p.stacked(token, head), g.packs);
    }
  }
  if constexpr (Normed) {
    dq_norm.store(p, share, dq_norms);
    dk_norm.store(p, share, dk_norms);
  }
}

/// Calls `f.operator()<T, Style, F>(problem, grid)`.
template <class Op, class Launch>
void with_problem(const Op& op, Pass pass, const Launch& f) {
  const bool normed = op.q_norm.defined();
  const auto run = [&]<class T, RopeStyle Style, Form F>() {
    const Tensor &q_norm = op.q_norm,
                 &k_norm = op.k_norm.defined() ? op.k_norm : op.q_norm;  // read by idle threads too
    const Problem<T, F> p{
        .tables = rotary_tables(op.cos, op.sin, op.positions, pass == Pass::forward ? 1 : -1,
                                op.gate_heads() > 0 ? "gated_split_rope: positions holds {0}, outside [0, {1})"
                                                    : "split_rope: positions holds {0}, outside [0, {1})"),
        .q_norm = q_norm.data<T>(),
        .k_norm = k_norm.data<T>(),
        .eps = static_cast<float>(op.eps),
        .tokens = op.x.rows(),
        .length = op.x.size(1),
        .heads = static_cast<int>(op.heads),
        .kv_heads = static_cast<int>(op.kv_heads),
        .size = static_cast<int>(op.head_size()),
        .team = Team::for_row(op.threads_per_head(), 1, 32),
        .token_teams = static_cast<int>(ceil_div(op.all_heads(), heads_per_team(pass, normed))),
        .value_heads = static_cast<int>(op.value_heads()),
        .gate_heads = static_cast<int>(op.gate_heads()),
        .offset = op.zero_centered ? 1.0F : 0.0F,
        .value_norm = op.value_norm};
    f.template operator()<T, Style, F>(p, p.team.grid(p.tokens * p.token_teams, block_threads));
  };
  with_float(op.x.dtype(), [&]<class T>() {
    const auto in_style = [&]<RopeStyle Style>() {
      normed ? run.template operator()<T, Style, Form::normed>() : run.template operator()<T, Style, Form::plain>();
    };
    if (op.is_extended()) return run.template operator()<T, RopeStyle::half, Form::extended>();
    op.style == RopeStyle::half ? in_style.template operator()<RopeStyle::half>()
                                : in_style.template operator()<RopeStyle::interleaved>();
  });
}

}  // namespace

template <bool Gated>
void HeadSplit<Gated>::cuda(Stream stream) {
  if (q_norm.defined()) kept = x.detached();
  with_problem(*this, Pass::forward, [&]<class T, RopeStyle Style, Form F>(const Problem<T, F>& p, Grid grid) {
    launch(split_heads<T, Style, F>, grid, stream, p, x.template data<T>(), q.template data<T>(), k.template data<T>(),
           v.template data<T>(), gate.template data<T>());
  });
}

template <bool Gated>
void HeadSplit<Gated>::cuda_vjp(Stream stream) {
  with_problem(*this, Pass::vjp, [&]<class T, RopeStyle Style, Form F>(const Problem<T, F>& p, Grid grid) {
    if (q_norm.wants_grad() || k_norm.wants_grad()) {
      grid.blocks = std::min<Index>(grid.blocks, sm_count() * resident_blocks);
    }
    const Shape by_warp{grid.blocks * (block_threads / 32), p.size};
    const PartialSums dq_norms(q_norm.grad, by_warp), dk_norms(k_norm.grad, by_warp);
    const auto grad = [](const Field& field) { return field.grad.data<T>(); };
    launch(join_heads<T, Style, F>, grid, stream, p, kept.template data<T>(), grad(q), grad(k), grad(v), grad(gate),
           grad(x), dq_norms.data(), dk_norms.data());
    dq_norms.add_up(stream);
    dk_norms.add_up(stream);
  });
}

template void SplitRope::cuda(Stream);
template void SplitRope::cuda_vjp(Stream);
template void GatedSplitRope::cuda(Stream);
template void GatedSplitRope::cuda_vjp(Stream);

}  // namespace pb::ops
