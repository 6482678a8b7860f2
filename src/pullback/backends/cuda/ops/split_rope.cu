// split_rope, in one pass over memory each way.
//
// A team, which is at most a warp, takes a few heads of one token, so that it reads its row of the tables once and has
// several loads in flight. Of each head a thread holds two packs that make whole pairs, or one pack that does not turn.
// Values are rounded wherever the separate ops would round them.
#include <pullback/backends/cuda/kit/sum.h>
#include <pullback/ops/split_rope.h>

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

template <class T>
struct Problem {
  RotaryTables tables;
  const T *q_norm, *k_norm;
  float eps;
  Index tokens, length;  ///< Of the whole batch, and of one row.
  int heads, kv_heads, size;
  Team team;
  int token_teams;

  __device__ bool has(Index token, int head) const { return token < tokens && head < heads + 2 * kv_heads; }
  __device__ bool rotates(int head) const { return head < heads + kv_heads; }
  __device__ const T* weight(int head) const { return head < heads ? q_norm : k_norm; }
  __device__ float scale(float squares) const { return rsqrtf(squares / size + eps); }

  /// A head's first channel in the stacked tensor, and in whichever of q, k and v has it.
  __device__ Index stacked(Index token, int head) const { return (token * (heads + 2 * kv_heads) + head) * size; }
  template <class U>
  __device__ U* apart(Index token, int head, U* q, U* k, U* v) const {
    if (head < heads) return q + (token * heads + head) * size;
    return (rotates(head) ? k : v) + (token * kv_heads + head - heads - (rotates(head) ? 0 : kv_heads)) * size;
  }
};

/// The channels that one thread has of any head. It reads zeros for those that it lacks.
template <class T, RopeStyle Style>
struct Share {
  static constexpr int pack = pack_size<T>, count = 2 * pack;
  using Values = Pairs<T, pack, Style>;

  __device__ explicit Share(const Problem<T>& p)
      : pair(p.team.rank() * pack),
        turns(pair < p.tables.pairs),
        first(turns ? Values::channel(0, pair, p.tables.pairs) : p.tables.pairs + pair),
        second(Values::channel(1, pair, p.tables.pairs)),
        any(first < p.size) {}

  __device__ Values load(const T* head, bool exists = true) const {
    Values values{};
    if (exists && any) values.packs[0] = Pack<T>::load(head + first);
    if (exists && turns) values.packs[1] = Pack<T>::load(head + second);
    return values;
  }
  template <class U>
  __device__ void store(U* head, const Pack<U, pack> (&packs)[2]) const {
    if (any) store_whole(head + first, packs[0]);
    if (turns) store_whole(head + second, packs[1]);
  }
  __device__ Angles<pack> angles(const Problem<T>& p, Index token) const {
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
  bool any;
};

template <class T, RopeStyle Style, bool Normed>
__global__ void __launch_bounds__(block_threads)
    split_heads(const Problem<T> p, const T* __restrict__ xs, T* q, T* k, T* v) {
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
    if constexpr (Normed) {
      Sums<1> squares{};
#pragma unroll
      for (int e = 0; e < S::count; ++e) squares.of[0] += S::at(y, e) * S::at(y, e);
      const float scale = p.scale(squares.over(p.team).of[0]);
      const auto w = share.load(p.weight(head));
      if (p.rotates(head)) y = S::make([&](int e) { return S::at(x[i], e) * scale * S::at(w, e); });
    }
    if (p.rotates(head) && share.turns) y = y.template turned<Style>(angles);
    if (p.has(token, head)) share.store(p.apart(token, head, q, k, v), y.packs);
  }
}

/// A norm's weight's gradient over the heads that one warp took, which goes to that warp's row of `all`.
template <class T, RopeStyle Style>
struct WarpSums {
  using S = Share<T, Style>;

  __device__ void store(const Problem<T>& p, const S& share, float* all) {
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
template <class T, RopeStyle Style, bool Normed>
__global__ void __launch_bounds__(block_threads, Normed ? resident_blocks : 5)
    join_heads(const Problem<T> p, const T* __restrict__ xs, const T* dq, const T* dk, const T* dv, T* __restrict__ dx,
               float* dq_norms, float* dk_norms) {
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
      cotangent[i] = share.load(p.apart(token, head, dq, dk, dv), p.has(token, head));
      if (Normed) x[i] = share.load(xs + p.stacked(token, head), p.has(token, head) && p.rotates(head));
    }
    const auto angles = share.angles(p, token);

#pragma unroll
    for (int i = 0; i < held; ++i) {
      const int head = first_head + i * p.token_teams;
      auto g = cotangent[i];
      if (p.rotates(head) && share.turns) g = g.template turned<Style>(angles);
      if constexpr (Normed) {
        const auto w = share.load(p.weight(head));
        Sums<2> sums{};
#pragma unroll
        for (int e = 0; e < S::count; ++e) {
          sums.of[0] += S::at(x[i], e) * S::at(x[i], e);
          sums.of[1] += S::at(g, e) * S::at(w, e) * S::at(x[i], e);
        }
        sums = sums.over(p.team);
        if (p.has(token, head) && p.rotates(head)) {
          const float scale = p.scale(sums.of[0]), slope = sums.of[1] / p.size * scale;
          const auto unit = [&](int e) { return S::at(x[i], e) * scale; };
#pragma unroll
          for (int e = 0; e < S::count; ++e) {
            if (head < p.heads) dq_norm[e] += S::at(g, e) * unit(e);
            if (head >= p.heads) dk_norm[e] += S::at(g, e) * unit(e);
          }
          g = S::make([&](int e) { return scale * (S::at(g, e) * S::at(w, e) - unit(e) * slope); });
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

Index threads_per_head(const SplitRope& op) { return (op.head_size() - op.cos.cols()) * size_of(op.x.dtype()) / 16; }

/// Calls `f.operator()<T, Style, Normed>(problem, grid)`.
template <class F>
void with_problem(const SplitRope& op, Pass pass, const F& f) {
  const bool normed = op.q_norm.defined();
  with_float(op.x.dtype(), [&]<class T>() {
    const Problem<T> p{
        .tables = rotary_tables(op.cos, op.sin, op.positions, pass == Pass::forward ? 1 : -1,
                                "split_rope: positions holds {0}, outside [0, {1})"),
        .q_norm = op.q_norm.data<T>(),
        .k_norm = op.k_norm.data<T>(),
        .eps = static_cast<float>(op.eps),
        .tokens = op.x.rows(),
        .length = op.x.size(1),
        .heads = static_cast<int>(op.heads),
        .kv_heads = static_cast<int>(op.kv_heads),
        .size = static_cast<int>(op.head_size()),
        .team = Team::for_row(threads_per_head(op), 1, 32),
        .token_teams = static_cast<int>(ceil_div(op.heads + 2 * op.kv_heads, heads_per_team(pass, normed)))};
    const Grid grid = p.team.grid(p.tokens * p.token_teams, block_threads);
    const auto in_style = [&]<RopeStyle Style>() {
      normed ? f.template operator()<T, Style, true>(p, grid) : f.template operator()<T, Style, false>(p, grid);
    };
    op.style == RopeStyle::half ? in_style.template operator()<RopeStyle::half>()
                                : in_style.template operator()<RopeStyle::interleaved>();
  });
}

}  // namespace

bool SplitRope::cuda_applies() const {
  const Index pack = 16 / size_of(x.dtype());
  return head_size() % pack == 0 && cos.cols() % pack == 0 && threads_per_head(*this) <= 32 && x.cols() <= INT32_MAX;
}

void SplitRope::cuda(Stream stream) {
  if (q_norm.defined()) kept = x.detached();
  with_problem(*this, Pass::forward, [&]<class T, RopeStyle Style, bool Normed>(const Problem<T>& p, Grid grid) {
    launch(split_heads<T, Style, Normed>, grid, stream, p, x.data<T>(), q.data<T>(), k.data<T>(), v.data<T>());
  });
}

void SplitRope::cuda_vjp(Stream stream) {
  with_problem(*this, Pass::vjp, [&]<class T, RopeStyle Style, bool Normed>(const Problem<T>& p, Grid grid) {
    if (q_norm.wants_grad() || k_norm.wants_grad()) {
      grid.blocks = std::min<Index>(grid.blocks, sm_count() * resident_blocks);
    }
    const Shape by_warp{grid.blocks * (block_threads / 32), p.size};
    const PartialSums dq_norms(q_norm.grad, by_warp), dk_norms(k_norm.grad, by_warp);
    launch(join_heads<T, Style, Normed>, grid, stream, p, kept.data<T>(), q.grad.data<T>(), k.grad.data<T>(),
           v.grad.data<T>(), x.grad.data<T>(), dq_norms.data(), dk_norms.data());
    dq_norms.add_up(stream);
    dk_norms.add_up(stream);
  });
}

}  // namespace pb::ops
