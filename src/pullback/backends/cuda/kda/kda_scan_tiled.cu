// The serial part of `kda`: a walk along the chunks of a sequence, either way. See kda_chunkwise.cuh.
//
// The columns of the state do not affect each other, so a warpgroup takes 64 of them. It works on transposes. Then S^T
// stays in fp32 accumulators, and it and every other intermediate is the left operand of the next product, straight
// from the registers. Each of its instructions adds to the time of a step, so other warps do all the loads and
// stores. The right operands stream through a ring of panels, whose size does not depend on K.
//
// Where keys repeat, M takes differences that are then summed up again, so roundings would add up over a chunk. The
// walk waits for memory and not for products, so the operands at fault get a second product with their remainders.
#include <pullback/backends/cuda/kda/kda_chunkwise.cuh>
#include <pullback/backends/cuda/kit/split_product.cuh>

namespace pb::cuda::PB_PATH {
namespace {

using namespace chunkwise;

/// A warp's 16 columns of the state, by token or by the channels of one panel.
using Strip = WarpTile<16, panel_size>;
using Square = Tile<chunk_size, panel_size>;

/// A summary is the forward without its outputs, for the first of the two walks of kda_segments.cuh.
enum class Pass { forward, summary, backward };

constexpr int loaders = on_hopper ? 32 : 64, storers = 64;
template <Pass P>
constexpr int threads = group_threads + loaders + (P == Pass::summary ? 0 : storers);

struct Parameters {
  Problem a;
  HeadMap<chunk_size, panel_size> from;
  Heads<BFloat16> to;
  const float* first_state;
  float *last_state, *cut_states;
  Panel* passages;
  /// Whether this is the first of the two walks of kda_segments.cuh. Forwards, the transition then follows the state
  /// as further columns, for which `from` reads as zeros.
  bool summarizes;
  int column_panels;
};

/// A block's columns of an fp32 matrix of K rows, from `column`. There is none if `first` is null.
struct StateColumns {
  float* first;
  int width, column;

  /// Calls `f(element, its place)` for the elements that lie within the matrix.
  template <int KeyPanels, class F>
  __device__ __forceinline__ void visit(Strip (&state)[KeyPanels], int rows, F f) const {
    if (!first) return;
    const int own = column + 16 * warp_index() + Strip::row(0);
    float* const origin = first + Strip::col(0) * width + own;
#pragma unroll
    for (int p = 0; p < KeyPanels; ++p) {
      state[p].for_each([&](float& x, int r, int c) {
        const int channel = panel_size * p + c / 2 * 8 + c % 2;
        if ((p + 1 < KeyPanels || channel < rows) && own + 8 * r < width) f(x, origin[channel * width + 8 * r]);
      });
    }
  }
};

/// What a block walks along. It lies in shared memory, since a large state leaves no registers for it.
struct Route {
  Span span;
  int steps, head, panel;  ///< `steps` is -1 for a block that has no work.
  bool is_backward, is_transition;
  StateColumns first, last;

  __device__ Span chunk(int step) const { return Chunks::chunk_of(span, is_backward ? steps - 1 - step : step); }
};

template <Pass P>
__device__ __forceinline__ Route find_route(const Parameters& p) {
  constexpr bool is_backward = P == Pass::backward;
  const Problem& a = p.a;
  const int panel = static_cast<int>(blockIdx.x % p.column_panels);
  const int head = static_cast<int>(blockIdx.x / p.column_panels % a.heads);
  const int index = static_cast<int>(blockIdx.x / p.column_panels / a.heads), sequences = a.chunks.sequences;
  const Segment segment = p.summarizes        ? a.segments.beside(a.chunks, index, is_backward)
                          : index < sequences ? a.segments.segment(a.chunks, index, 0)
                                              : a.segments.beside(a.chunks, index - sequences, true);
  const bool is_transition = P == Pass::summary && panel >= a.value_panels;
  if (segment.sequence < 0 || (is_transition && segment.cut_before < 0)) return {.steps = -1};

  const auto columns_of = [&](const float* states, int n) -> StateColumns {
    const int width = is_transition ? a.key_size : a.value_size;
    return {states ? const_cast<float*>(states) + a.item(n, head) * a.key_size * width : nullptr, width,
            (is_transition ? panel - a.value_panels : panel) * panel_size};
  };
  const int entry = segment.entry(is_backward), exit = segment.exit(is_backward);
  const StateColumns first = entry < 0 ? columns_of(p.first_state, segment.sequence)
                                       : columns_of(p.summarizes ? nullptr : p.cut_states, entry);
  const StateColumns last = is_transition  ? columns_of(a.transitions, entry)
                            : p.summarizes ? columns_of(p.cut_states, exit)
                                           : columns_of(exit < 0 ? p.last_state : nullptr, segment.sequence);
  const int steps = (segment.span.count + chunk_size - 1) / chunk_size;
  return {segment.span, steps, head, panel, is_backward, is_transition, first, last};
}

template <int KeyPanels>
struct Scales {
  alignas(16) float beta[chunk_size];
  float gamma[KeyPanels][panel_size];
};

/// An item's buffer in a ring, and how many items that buffer has held before.
struct Turn {
  unsigned stage, lap;

  /// Of item `index` of a step that has `Count`.
  template <unsigned Stages, unsigned Count = 1>
  __device__ __forceinline__ static Turn of(unsigned step, unsigned index = 0) {
    if constexpr (Stages % Count == 0) {
      return {step % (Stages / Count) * Count + index, step / (Stages / Count)};
    } else {
      return {(step * Count + index) % Stages, (step * Count + index) / Stages};
    }
  }
};

template <Pass P, int KeyPanels>
struct Memory {
  /// A small summary leaves a processor half idle, and takes few registers.
  static constexpr int blocks_at_once = on_hopper && P == Pass::summary && KeyPanels <= 2 ? 2 : 1;
  static constexpr bool has_room = on_hopper && blocks_at_once == 1;
  /// With room, the ring runs more than a step ahead. Two whole steps are slower again.
  static constexpr int factor_stages = !has_room ? 8 : KeyPanels <= 2 ? 13 : 18;
  static constexpr int token_stages = has_room ? 3 : 2, passage_stages = has_room ? 6 : 2;

  Square factors[factor_stages];
  Square tokens[token_stages];  ///< Each arrives as `from`, and leaves as `to`.
  Square passage[passage_stages];
  Scales<KeyPanels> scales[token_stages];
  Route route;
  LoadBarrier<loaders> factor_loaded[factor_stages], tokens_loaded[token_stages];
  Barrier factor_used[factor_stages], tokens_used[token_stages], tokens_stored[token_stages];
  Barrier passage_written[passage_stages], passage_stored[passage_stages];

  /// The whole block must call.
  __device__ void init_barriers() {
    const unsigned i = threadIdx.x;
    if (i < factor_stages) factor_loaded[i].init(), factor_used[i].init(group_threads);
    if (i < token_stages) tokens_loaded[i].init(), tokens_used[i].init(group_threads), tokens_stored[i].init(storers);
    if (i < passage_stages) passage_written[i].init(group_threads), passage_stored[i].init(storers);
    __syncthreads();
  }
};

/// Calls `f(panel)` for a chunk's factors, in the order that a `Step` takes them.
template <Pass P, int KeyPanels, class F>
__host__ __device__ constexpr void for_each_factor(F f) {
  constexpr Factors at{KeyPanels};
  if (P == Pass::backward) {
    for (int p = 0; p < KeyPanels; ++p) f(at.kd(p));
    f(at.aqk()), f(at.m_transposed(1)), f(at.m_transposed(0));
    for (int p = 0; p < KeyPanels; ++p) f(at.qg(p));
    for (int p = 0; p < KeyPanels; ++p) f(at.kg(p));
  } else {
    for (int panel = 0; panel < at.count(); ++panel) {
      const bool is_for_outputs = panel == at.aqk() || (panel < 2 * KeyPanels && panel == at.qg(panel / 2));
      if (P == Pass::forward || !is_for_outputs) f(panel);
    }
  }
}

template <Pass P, int KeyPanels>
__device__ __forceinline__ void load_chunks(const Parameters& p, Memory<P, KeyPanels>& shared) {
  using Shared = Memory<P, KeyPanels>;
  const Problem& a = p.a;
  const Route& route = shared.route;
  unsigned fetched = 0;
  for (int step = 0; step < route.steps; ++step) {
    const Span chunk = route.chunk(step);
    const Index item = a.item(chunk.slot, route.head);
    const Turn turn = Turn::of<Shared::token_stages>(step);
    (P == Pass::summary ? shared.tokens_used : shared.tokens_stored)[turn.stage].wait(turn.lap - 1);
    shared.tokens_loaded[turn.stage].fetch([&](auto& copies) {
      const auto& scales = *reinterpret_cast<const Scales<KeyPanels>*>(a.scales + a.scales_before(item));
      load_image(shared.scales[turn.stage], scales, copies);
      load(shared.tokens[turn.stage], p.from, {chunk.batch, chunk.first, route.head, route.panel * panel_size}, copies);
    });
    const Panel* const factors = a.factors + a.factors_before(item);
    for_each_factor<P, KeyPanels>([&](int panel) {
      const Turn next = Turn::of<Shared::factor_stages>(fetched++);
      shared.factor_used[next.stage].wait(next.lap - 1);
      shared.factor_loaded[next.stage].fetch(
          [&](auto& copies) { load_image(shared.factors[next.stage], factors[panel], copies); });
    });
  }
  if constexpr (!on_hopper) ptx::wait_for_copies();
}

/// All storers must call.
__device__ __forceinline__ void store_rows(GlobalRows<BFloat16> to, Square& from) {
  constexpr int rows_at_once = storers / 8, rounds = chunk_size / rows_at_once;
  const int own = static_cast<int>(threadIdx.x % storers), row = own / 8, chunk = own % 8;
  Pack<BFloat16> chunks[rounds];
#pragma unroll
  for (int i = 0; i < rounds; ++i)
    chunks[i] = *reinterpret_cast<Pack<BFloat16>*>(from.chunk_at(row, chunk, rows_at_once * i, 0));
#pragma unroll
  for (int i = 0; i < rounds; ++i) {
    const int r = row + rows_at_once * i;
    if (r < to.count && 8 * chunk < to.cols) store_whole(to.data + r * to.stride + 8 * chunk, chunks[i]);
  }
}

template <Pass P, int KeyPanels>
__device__ __forceinline__ void store_chunks(const Parameters& p, Memory<P, KeyPanels>& shared) {
  using Shared = Memory<P, KeyPanels>;
  const Problem& a = p.a;
  const Route& route = shared.route;
  for (int step = 0; step < route.steps; ++step) {
#pragma unroll 1
    for (int i = 0; p.passages && i <= KeyPanels; ++i) {
      const Index item = a.item(route.chunk(step).slot, route.head);
      Panel& to = p.passages[a.passages_before(item, route.panel) + (i < KeyPanels ? 1 + i : 0)];
      const Turn turn = Turn::of<Shared::passage_stages, KeyPanels + 1>(step, i);
      shared.passage_written[turn.stage].wait(turn.lap);
      send<storers>(&to, shared.passage[turn.stage]);
      wait_until_sent();
      shared.passage_stored[turn.stage].arrive();
    }
    const Span span = route.chunk(step);
    const Turn turn = Turn::of<Shared::token_stages>(step);
    shared.tokens_used[turn.stage].wait(turn.lap);
    if (p.to.data) {
      const int column = route.panel * panel_size;
      store_rows(
          {p.to.at(span.batch, span.first, route.head) + column, p.to.token_stride, span.count, a.value_size - column},
          shared.tokens[turn.stage]);
    }
    publish_stores();
    shared.tokens_stored[turn.stage].arrive();
  }
}

__device__ __forceinline__ void scale_columns(Strip& tile, const float* factors) {
  factors += tile.col(0);
  tile.for_each([&](float& x, int /*r*/, int c) { x *= column_value(factors, c); });
}

/// A warp's share of the work on one chunk.
template <Pass P, int KeyPanels>
class Step {
 public:
  using Shared = Memory<P, KeyPanels>;

  __device__ __forceinline__ Step(Shared& shared, Strip (&state)[KeyPanels], unsigned step, bool keeps)
      : shared_(shared), state_(state), step_(step), keeps_(keeps), turn_(Turn::of<Shared::token_stages>(step)) {}

  __device__ __forceinline__ void run() {
    shared_.tokens_loaded[turn_.stage].wait(turn_.lap);
    if constexpr (P == Pass::backward) {
      backward();
    } else {
      forward();
    }
    shared_.tokens_used[turn_.stage].arrive();
#pragma unroll
    for (int p = 0; p < KeyPanels; ++p) finish<0>(state_[p]);
    release();
  }

 private:
  static constexpr int factor_count = Factors{KeyPanels}.count() - (P == Pass::summary ? KeyPanels + 1 : 0);
  /// Whether the whole state is rounded at once. Otherwise each panel waits for the products of the last.
  static constexpr bool is_small = on_hopper && KeyPanels <= 2;

  /// N = M beta (V - Kg S),  O = Qg S + Aqk N,  S' = gamma S + Kd^T N
  __device__ __forceinline__ void forward() {
    constexpr bool outputs = P == Pass::forward;
    Strip error = widened(read_tokens()), n, o;
    error.scale(-1);
    Fragments<panel_size> s[KeyPanels];
#pragma unroll
    for (int p = 0; is_small && p < KeyPanels; ++p) s[p] = rounded(state_[p]);
#pragma unroll
    for (int p = 0; p < KeyPanels; ++p) {
      if (!is_small && p > 0) outputs ? finish<0>(error, o) : finish<0>(error), release();
      if (!is_small) s[p] = rounded(state_[p]);
      start_adding(error, s[p], next().transposed());  // Kg
      if (!outputs) continue;
      const auto qg = next().transposed();
      p == 0 ? start_product(o, s[p], qg) : start_adding(o, s[p], qg);
      keep(p, s[p]);
    }
    finish<outputs ? 1 : 0>(error);
    error.scale(-1);
    scale_columns(error, scales().beta);
    Fragments<chunk_size> e = rounded(error);
    start_product(n, e, next());  // M^T
    start_adding(n, e, next());
    if (outputs) finish<2>(o);
    release(2);
    decay_early();
    finish_after<0>(state_[KeyPanels - 1], n);
    release();

    Split<chunk_size> terms = split(n);
    const auto write_outputs = [&] {
      keep(KeyPanels, terms.high);
      finish<2 * KeyPanels>(o);
      write_tokens(o);
    };
    if (outputs) start_split(o, terms, next().transposed());  // Aqk
    if (outputs && !on_hopper) write_outputs();
#pragma unroll
    for (int p = 0; p < KeyPanels; ++p) {
      const auto kd = next();
      decay_late(p);
      start_split(state_[p], terms, kd);
    }
    if (outputs && on_hopper) write_outputs();
  }

  /// Y = M^T (Aqk^T dO + Kd dS'),  dV = beta Y,  dS = gamma dS' + Qg^T dO - Kg^T dV
  __device__ __forceinline__ void backward() {
    Strip dn, y;
    Split<panel_size> ds[KeyPanels];
#pragma unroll
    for (int p = 0; is_small && p < KeyPanels; ++p) ds[p] = split(state_[p]);
#pragma unroll
    for (int p = 0; p < KeyPanels; ++p) {
      if (!is_small && p > 0) finish<0>(dn), release();
      if (!is_small) ds[p] = split(state_[p]);
      start_split(dn, ds[p], next().transposed(), p > 0);  // Kd
      keep(p, ds[p].high);
    }
    Fragments<chunk_size> d_o = read_tokens();
    start_adding(dn, d_o, next());  // Aqk
    finish<0>(dn);
    release();
    Split<chunk_size> terms = split(dn);
    start_product(y, terms.high, next().transposed());  // M^T: its remainder, and then its rounding
    start_split(y, terms, next().transposed());
    decay_early();
    finish_after<0>(state_[KeyPanels - 1], y);
    release();

    if constexpr (!is_small) d_o = read_tokens();  // again, to save registers
#pragma unroll
    for (int p = 0; p < KeyPanels; ++p) {
      const auto qg = next();
      decay_late(p);
      start_adding(state_[p], d_o, qg);
    }
    keep(KeyPanels, rounded(y));
    scale_columns(y, scales().beta);
    write_tokens(y);
    y.for_each([](float& x, int /*r*/, int /*c*/) { x = -x; });
    terms = split(y);
#pragma unroll
    for (int p = 0; p < KeyPanels; ++p) start_split(state_[p], terms, next());  // Kg
  }

  /// Waits for the next factor. On sm80 the products with those before it are over.
  __device__ __forceinline__ auto next() {
    if constexpr (!on_hopper) release();
    const Turn turn = Turn::of<Shared::factor_stages, factor_count>(step_, taken_++);
    shared_.factor_loaded[turn.stage].wait(turn.lap);
    return view(shared_.factors[turn.stage]);
  }

  /// Hands back the factors taken so far, but for the last `in_use`.
  __device__ __forceinline__ void release(int in_use = 0) {
#pragma unroll
    for (int i = 0; i < factor_count; ++i) {
      if (i < released_ || i >= taken_ - in_use) continue;
      shared_.factor_used[Turn::of<Shared::factor_stages, factor_count>(step_, i).stage].arrive();
    }
    released_ = std::max(released_, taken_ - in_use);
  }

  /// Read afresh, or the addresses that follow from it would fill the registers between their uses.
  __device__ static int own_row() { return static_cast<int>(ptx::thread_in_block() / 32 * 16); }

  __device__ __forceinline__ const Scales<KeyPanels>& scales() const { return shared_.scales[turn_.stage]; }

  /// With zeros past the chunk's end, where the load may have run into another sequence.
  __device__ __forceinline__ Fragments<chunk_size> read_tokens() const {
    const Route& route = shared_.route;
    const int count = route.span.count - chunk_size * (P == Pass::backward ? route.steps - 1 - step_ : step_);
    Fragments<chunk_size> tokens = load_transposed<chunk_size>(shared_.tokens[turn_.stage], 0, own_row());
    if (__any_sync(~0U, count < chunk_size)) {
      const int own = count - Strip::col(0);
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int left = own - i / 2 * 8;
        tokens.at[i / 4][i % 4] &= left > 1 ? ~0U : left > 0 ? 0xFFFFU : 0;
      }
    }
    return tokens;
  }

  __device__ __forceinline__ void write_tokens(const Strip& values) const {
    __syncwarp();
    store_transposed(shared_.tokens[turn_.stage], 0, own_row(), rounded(values));
  }

  /// Passes on the warp's rows of a panel of the passage: first those of the state, and then that of the tokens.
  __device__ __forceinline__ void keep(int index, const Fragments<panel_size>& rows) const {
    if (!keeps_) return;
    const Turn turn = Turn::of<Shared::passage_stages, KeyPanels + 1>(step_, index);
    shared_.passage_stored[turn.stage].wait(turn.lap - 1);
    store(shared_.passage[turn.stage], own_row(), rows);
    publish_stores();
    shared_.passage_written[turn.stage].arrive();
  }

  /// Hopper applies gamma while products run. Elsewhere that gains nothing, and all of gamma would wait in registers.
  __device__ __forceinline__ void decay_early() const {
#pragma unroll
    for (int p = 0; on_hopper && p < KeyPanels; ++p) scale_columns(state_[p], scales().gamma[p]);
  }
  __device__ __forceinline__ void decay_late(int p) const {
    if constexpr (!on_hopper) scale_columns(state_[p], scales().gamma[p]);
  }

  Shared& shared_;
  Strip (&state_)[KeyPanels];
  unsigned step_;
  bool keeps_;
  Turn turn_;  ///< Of the tokens and the scales.
  int taken_ = 0, released_ = 0;
};

template <Pass P, int KeyPanels>
__global__ void __launch_bounds__(threads<P>, Memory<P, KeyPanels>::blocks_at_once)
    walk_chunks(const __grid_constant__ Parameters p) {
  auto& shared = ptx::shared_memory<Memory<P, KeyPanels>>();
  const Route& route = shared.route;
  if (threadIdx.x == 0) shared.route = find_route<P>(p);
  shared.init_barriers();
  if (route.steps < 0) return;

  if (const int helper = 32 * warp_index() - group_threads; helper >= 0) {
    return helper < loaders || P == Pass::summary ? load_chunks(p, shared) : store_chunks(p, shared);
  }
  Strip state[KeyPanels];
  StateColumns{route.first}.visit(state, p.a.key_size, [](float& x, float given) { x = given; });
  if (P == Pass::summary && route.is_transition) {
#pragma unroll
    for (int i = 0; i < KeyPanels; ++i) {
      const int diagonal = route.last.column + 16 * warp_index() + Strip::row(0) - Strip::col(0) - panel_size * i;
      state[i].for_each([&](float& x, int r, int c) { x = c / 2 * 8 + c % 2 - 8 * r == diagonal ? 1 : 0; });
    }
  }
  for (int step = 0; step < route.steps; ++step) {
    Step<P, KeyPanels>(shared, state, step, p.passages != nullptr).run();
  }
  StateColumns{route.last}.visit(state, p.a.key_size, [](float x, float& result) { result = x; });
}

template <Pass P, int KeyPanels = 1>
void launch_walk(Stream stream, const Parameters& p, Index segments) {
  if constexpr (KeyPanels * panel_size < max_head_size) {
    if (p.a.key_panels > KeyPanels) return launch_walk<P, KeyPanels + 1>(stream, p, segments);
  }
  launch(walk_chunks<P, KeyPanels>, {segments * p.a.heads * p.column_panels, threads<P>, sizeof(Memory<P, KeyPanels>)},
         stream, p);
}

}  // namespace
}  // namespace pb::cuda::PB_PATH

namespace pb::cuda::chunkwise {

template <>
void Kernels<PB_PATH::path>::scan(Stream stream, const Problem& a, const Walk& walk) {
  using namespace PB_PATH;
  const int cuts = a.segments.cuts;
  const Buffer cut_states = empty({cuts, a.heads, a.key_size, a.value_size}, walk.from.options(DType::fp32));
  Parameters p{
      .a = a, .from = walk.from, .first_state = walk.first_state.data<float>(), .cut_states = cut_states.data<float>()};
  if (cuts > 0) {
    Parameters first = p;
    first.summarizes = true;
    first.column_panels = a.value_panels + (walk.is_backward ? 0 : a.key_panels);
    (walk.is_backward ? launch_walk<Pass::backward> : launch_walk<Pass::summary>)(stream, first, cuts);
    carry(stream, a, walk.is_backward, p.cut_states);
  }
  p.to = heads_of<BFloat16>(walk.to);
  p.last_state = walk.last_state.data<float>();
  p.passages = walk.is_backward ? a.backward : a.forward;
  p.column_panels = a.value_panels;
  (walk.is_backward ? launch_walk<Pass::backward> : launch_walk<Pass::forward>)(stream, p,
                                                                                Index{a.chunks.sequences} + cuts);
}

}  // namespace pb::cuda::chunkwise
