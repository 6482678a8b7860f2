// The serial part of `kda`: a walk along the chunks of a sequence, either way. See kda_chunkwise.cuh.
//
// The columns of the state do not affect each other, so a warpgroup takes 64 of them. It works on transposes. Then S^T
// stays in fp32 accumulators, and it and every other intermediate is the left operand of the next product, straight
// from the registers. The right operands stream through a ring of panels, whose size does not depend on K.
//
// Where keys repeat, M takes differences that are then summed up again, so roundings would add up over a chunk. The
// walk waits for memory and not for products, so the operands at fault get a second product with their remainders.
#include <pullback/backends/cuda/kda/kda_chunkwise.cuh>
#include <pullback/backends/cuda/kit/product.cuh>

namespace pb::cuda::PB_PATH {
namespace {

using namespace chunkwise;

/// A warp's 16 columns of the state, by token or by the channels of one panel.
using Strip = WarpTile<16, panel_size>;
using Square = Tile<chunk_size, panel_size>;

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
  int ahead;  // TEMP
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
  int steps, head, panel;
  const Panel* factors;  ///< Those of the first step,
  Index stride;          ///< and the way to the next.
  StateColumns last;
};

template <int KeyPanels>
struct Scales {
  alignas(16) float beta[chunk_size];
  float gamma[KeyPanels][panel_size];
};

template <int KeyPanels, int Slots>
struct Memory {
  Square ring[Slots];
  Square tokens[2];  ///< Each arrives as `from`, and leaves as `to`.
  Square scratch;
  Scales<KeyPanels> scales[2];
  Route route;
  LoadBarrier<32> panel_loaded[Slots];
  LoadBarrier<group_threads> tokens_loaded[2];
};

/// The factors of one chunk after another, as one step sees them. A backward walk reads each chunk's panels from the
/// last to the first. A panel must be fewer than `Slots` ahead of the oldest that has not been released.
template <int KeyPanels, bool Backward, int Slots>
class FactorRing {
 public:
  __device__ __forceinline__ FactorRing(Memory<KeyPanels, Slots>& shared, int step)
      : shared_(shared), start_(step * count) {}

  __device__ __forceinline__ void fill() const { fetch(0, Slots); }

  /// Waits for a panel.
  __device__ __forceinline__ auto operator[](int panel) const {
    const unsigned n = start_ + turn(panel);
    shared_.panel_loaded[n % Slots].wait(n / Slots);
    return view(shared_.ring[n % Slots]);
  }

  /// The warps meet in these, so all must have finished their products with what is released.
  __device__ __forceinline__ void release_before(int panel) { release(turn(panel)); }
  __device__ __forceinline__ void release_all() { release(count); }

 private:
  static constexpr unsigned count = Factors{KeyPanels}.count();

  __device__ static unsigned turn(unsigned panel) { return Backward ? count - 1 - panel : panel; }

  __device__ __forceinline__ void release(unsigned panels) {
    __syncthreads();
    fetch(start_ + released_ + Slots, start_ + panels + Slots);
    released_ = panels;
  }

  /// The warps take turns.
  __device__ __forceinline__ void fetch(unsigned begin, unsigned end) const {
    const Route& route = shared_.route;
    end = std::min(end, route.steps * count);
#pragma unroll 1
    for (unsigned n = begin + warp_index(); n < end; n += group_warps) {
      const Panel& panel = route.factors[n / count * route.stride + turn(n % count)];
      shared_.panel_loaded[n % Slots].fetch([&](auto& copies) { load_image(shared_.ring[n % Slots], panel, copies); });
    }
  }

  Memory<KeyPanels, Slots>& shared_;
  unsigned start_, released_ = 0;
};

__device__ __forceinline__ void scale_columns(Strip& tile, const float* factors) {
  factors += tile.col(0);
  tile.for_each([&](float& x, int /*r*/, int c) { x *= column_value(factors, c); });
}

template <class Right>
__device__ __forceinline__ void start_term(bool is_first, Strip& sum, Fragments<panel_size>& left, Right right) {
  is_first ? start_product(sum, left, right) : start_adding(sum, left, right);
}

/// A warp's share of the work on one chunk.
template <int KeyPanels>
struct Step {
  /// For how many panels of the state the registers can also hold the rounding.
  static constexpr int at_once = KeyPanels == 2 ? 2 : 1;

  Strip (&state)[KeyPanels];
  Square &tokens, &scratch;
  const Scales<KeyPanels>& scales;
  Panel* passage;  ///< May be null.

  /// Read afresh, or the addresses that follow from it would fill the registers between their uses.
  __device__ static int own_row() { return 16 * __shfl_sync(~0U, static_cast<int>(ptx::thread_in_block() / 32), 0); }

  /// N = M beta (V - Kg S),  O = Qg S + Aqk N,  S' = gamma S + Kd^T N
  template <class Ring, class F>
  __device__ __forceinline__ void forward(Ring& ring, F halfway) const {
    constexpr Factors f{KeyPanels};
    Strip error = widened(load_transposed<chunk_size>(tokens, 0, own_row())), n, o;
    error.scale(-1);
#pragma unroll
    for (int first = 0; first < KeyPanels; first += at_once) {
      if (first > 0) {
        finish<0>(error, o);
        ring.release_before(f.kg(first));
      }
      Fragments<panel_size> s[at_once];
#pragma unroll
      for (int i = 0; i < at_once; ++i) s[i] = rounded(state[first + i]);
#pragma unroll
      for (int i = 0; i < at_once; ++i) start_adding(error, s[i], ring[f.kg(first + i)].transposed());
#pragma unroll
      for (int i = 0; i < at_once; ++i) start_term(first + i == 0, o, s[i], ring[f.qg(first + i)].transposed());
#pragma unroll
      for (int i = 0; i < at_once; ++i) keep(1 + first + i, s[i]);
    }
    finish<at_once>(error);
    error.scale(-1);
    scale_columns(error, scales.beta);
    Fragments<chunk_size> e = rounded(error);
    start_product(n, e, ring[f.m_transposed(0)]);
    start_adding(n, e, ring[f.m_transposed(1)]);
    finish<2>(o);
    ring.release_before(f.m_transposed(0));
    halfway();
    decay();
    finish_after<0>(state[KeyPanels - 1], n);

    Fragments<chunk_size> high = rounded(n), low = remainder(n, high);
    const auto aqk = ring[f.aqk()].transposed();
    start_adding(o, high, aqk);
    start_adding(o, low, aqk);
#pragma unroll
    for (int p = 0; p < KeyPanels; ++p) {
      const auto kd = ring[f.kd(p)];
      start_adding(state[p], high, kd);
      start_adding(state[p], low, kd);
    }
    finish<2 * KeyPanels>(o);
    store_transposed(tokens, 0, own_row(), rounded(o));
    keep(0, high);
    finish_state();
  }

  /// Y = M^T (Aqk^T dO + Kd dS'),  dV = beta Y,  dS = gamma dS' + Qg^T dO - Kg^T dV
  template <class Ring, class F>
  __device__ __forceinline__ void backward(Ring& ring, F halfway) const {
    constexpr Factors f{KeyPanels};
    constexpr int last = KeyPanels - 1;
    Strip dn, y;
#pragma unroll
    for (int first = last; first >= 0; first -= at_once) {
      if (first < last) finish<0>(dn);
      Fragments<panel_size> ds[at_once], ds_low[at_once];
#pragma unroll
      for (int i = 0; i < at_once; ++i)
        ds[i] = rounded(state[first - i]), ds_low[i] = remainder(state[first - i], ds[i]);
#pragma unroll
      for (int i = 0; i < at_once; ++i) {
        const auto kd = ring[f.kd(first - i)].transposed();
        start_term(first - i == last, dn, ds[i], kd);
        start_adding(dn, ds_low[i], kd);
      }
#pragma unroll
      for (int i = 0; i < at_once; ++i) keep(1 + first - i, ds[i]);
    }
    Fragments<chunk_size> d_o = load_transposed<chunk_size>(tokens, 0, own_row());
    start_adding(dn, d_o, ring[f.aqk()]);
    finish<0>(dn);
    Fragments<chunk_size> high = rounded(dn), low = remainder(dn, high);
    start_product(y, high, ring[f.m_transposed(1)].transposed());
    const auto m = ring[f.m_transposed(0)].transposed();
    start_adding(y, low, m);
    start_adding(y, high, m);
    ring.release_before(f.m_transposed(1));
    halfway();
    decay();
    finish_after<0>(state[last], y);

    if constexpr (KeyPanels > 2) d_o = load_transposed<chunk_size>(tokens, 0, own_row());  // again, to save registers
#pragma unroll
    for (int p = last; p >= std::max(last - 1, 0); --p) start_adding(state[p], d_o, ring[f.qg(p)]);
    keep(0, rounded(y));
    scale_columns(y, scales.beta);
    store_transposed(tokens, 0, own_row(), rounded(y));
    y.for_each([](float& x, int /*r*/, int /*c*/) { x = -x; });
    high = rounded(y), low = remainder(y, high);
#pragma unroll
    for (int p = last; p >= 0; --p) {
      if (p == last - 2) {
        finish_state();
        ring.release_before(f.qg(p));
      }
      if (p <= last - 2) start_adding(state[p], d_o, ring[f.qg(p)]);
      const auto kg = ring[f.kg(p)];
      start_adding(state[p], high, kg);
      start_adding(state[p], low, kg);
    }
    finish_state();
  }

  __device__ __forceinline__ void decay() const {
#pragma unroll
    for (int p = 0; p < KeyPanels; ++p) scale_columns(state[p], scales.gamma[p]);
  }

  __device__ __forceinline__ void finish_state() const {
#pragma unroll
    for (int p = 0; p < KeyPanels; ++p) finish<0>(state[p]);
  }

  /// Writes the warp's rows of a panel of the passage, which lie together.
  __device__ __forceinline__ void keep(int panel, const Fragments<panel_size>& rows) const {
    if (!passage) return;
    const int row = own_row();
    store(scratch, row, rows);
    __syncwarp();
    const int own = 8 * row + lane_index();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      __stwb(reinterpret_cast<uint4*>(passage + panel) + own + 32 * i,
             reinterpret_cast<const uint4*>(&scratch)[own + 32 * i]);
    }
    __syncwarp();
  }
};

template <int KeyPanels, bool Backward, int Slots>
__global__ void __launch_bounds__(group_threads, 1) walk_chunks(const __grid_constant__ Parameters p) {
  auto& shared = ptx::shared_memory<Memory<KeyPanels, Slots>>();
  const Problem& a = p.a;
  const int panel = static_cast<int>(blockIdx.x % p.column_panels);
  const int head = static_cast<int>(blockIdx.x / p.column_panels % a.heads), row = 16 * warp_index();
  const int index = static_cast<int>(blockIdx.x / p.column_panels / a.heads), sequences = a.chunks.sequences;
  const Segment segment = p.summarizes        ? a.segments.beside(a.chunks, index, Backward)
                          : index < sequences ? a.segments.segment(a.chunks, index, 0)
                                              : a.segments.beside(a.chunks, index - sequences, true);
  const bool is_transition = panel >= a.value_panels;
  if (segment.sequence < 0 || (is_transition && segment.cut_before < 0)) return;

  const auto columns_of = [&](const float* states, int n) -> StateColumns {
    const int width = is_transition ? a.key_size : a.value_size;
    return {states ? const_cast<float*>(states) + a.item(n, head) * a.key_size * width : nullptr, width,
            (is_transition ? panel - a.value_panels : panel) * panel_size};
  };
  const int entry = segment.entry(Backward), exit = segment.exit(Backward);
  const StateColumns first = entry < 0 ? columns_of(p.first_state, segment.sequence)
                                       : columns_of(p.summarizes ? nullptr : p.cut_states, entry);
  const StateColumns last = is_transition  ? columns_of(a.transitions, entry)
                            : p.summarizes ? columns_of(p.cut_states, exit)
                                           : columns_of(exit < 0 ? p.last_state : nullptr, segment.sequence);

  if (threadIdx.x == 0) {
    const int steps = (segment.span.count + chunk_size - 1) / chunk_size;
    const Index item = a.item(segment.span.slot + (Backward ? steps - 1 : 0), head);
    shared.route = {segment.span,
                    steps,
                    head,
                    panel,
                    a.factors + a.factors_before(item),
                    a.factors_before(Backward ? -a.heads : a.heads),
                    last};
  }
  if (threadIdx.x < Slots) shared.panel_loaded[threadIdx.x].init();
  if (threadIdx.x < 2) shared.tokens_loaded[threadIdx.x].init();
  __syncthreads();

  using Ring = FactorRing<KeyPanels, Backward, Slots>;
  const Route& route = shared.route;
  const auto chunk_at = [&](int n) { return Chunks::chunk_of(route.span, Backward ? route.steps - 1 - n : n); };
  const auto place_of = [&](const Span& chunk) -> Place {
    return {chunk.batch, chunk.first, route.head, route.panel * panel_size};
  };
  const auto scales_of = [&](const Span& chunk) -> const Scales<KeyPanels>& {
    return *reinterpret_cast<const Scales<KeyPanels>*>(a.scales + a.scales_before(a.item(chunk.slot, route.head)));
  };
  const auto fetch_tokens = [&](int n) {
    if (n >= route.steps) return;
    shared.tokens_loaded[n % 2].fetch([&](auto& copies) {
      const Span chunk = chunk_at(n);
      load_image(shared.scales[n % 2], scales_of(chunk), copies);
      load(shared.tokens[n % 2], p.from, place_of(chunk), copies);
    });
  };
  Ring(shared, 0).fill();
  fetch_tokens(0);

  Strip state[KeyPanels];
  first.visit(state, a.key_size, [](float& x, float given) { x = given; });
  if (!Backward && is_transition) {
#pragma unroll
    for (int i = 0; i < KeyPanels; ++i) {
      const int diagonal = last.column + row + Strip::row(0) - Strip::col(0) - panel_size * i;
      state[i].for_each([&](float& x, int r, int c) { x = c / 2 * 8 + c % 2 - 8 * r == diagonal ? 1 : 0; });
    }
  }

  for (int n = 0; n < route.steps; ++n) {
    const Span chunk = chunk_at(n);
    const Index item = a.item(chunk.slot, route.head);
    Square& tokens = shared.tokens[n % 2];
    shared.tokens_loaded[n % 2].wait(n / 2);
    if (chunk.count < chunk_size) clear_rows<group_threads>(chunk.count, tokens);
    Panel* const passage = p.passages ? p.passages + a.passages_before(item, route.panel) : nullptr;
    const Step<KeyPanels> step{state, tokens, shared.scratch, shared.scales[n % 2], passage};
    const auto look_ahead = [&] {  // once the warps have met, and so have stored the last step's tokens
      fetch_tokens(n + 1);
#ifdef PB_SM90
      if (p.ahead > 0 && n + 2 < route.steps && row == 48 && elect_lane()) {
        const Span later = chunk_at(n + 2);
        prefetch(p.from, place_of(later));
        prefetch(scales_of(later));
        if (p.ahead > 1)
          prefetch(
              *reinterpret_cast<const Panel(*)[Factors{KeyPanels}.count()]>(route.factors + (n + 2) * route.stride));
      }
      __syncwarp();
#endif
    };
    Ring ring(shared, n);
    if constexpr (Backward) {
      step.backward(ring, look_ahead);
    } else {
      step.forward(ring, look_ahead);
    }
    publish_stores();
    ring.release_all();
    if (p.to.data) {
      const Span done = chunk_at(n);
      const Place at = place_of(done);
      store<group_threads>(
          {p.to.at(at.batch, at.token, at.head) + at.column, p.to.token_stride, done.count, a.value_size - at.column},
          tokens);
    }
  }
  StateColumns{route.last}.visit(state, a.key_size, [](float x, float& result) { result = x; });
}

template <int KeyPanels, int Slots = 9>
void launch_walk(Stream stream, const Parameters& p, Index segments, bool is_backward) {
  launch(is_backward ? walk_chunks<KeyPanels, true, Slots> : walk_chunks<KeyPanels, false, Slots>,
         {segments * p.a.heads * p.column_panels, group_threads, sizeof(Memory<KeyPanels, Slots>)}, stream, p);
}

}  // namespace
}  // namespace pb::cuda::PB_PATH

namespace pb::cuda::chunkwise {

template <>
void Kernels<PB_PATH::path>::scan(Stream stream, const Problem& a, const Walk& walk) {
  using namespace PB_PATH;
  static const int ahead = getenv("KDA_AHEAD") ? atoi(getenv("KDA_AHEAD")) : 2;  // TEMP
#ifdef ONLY
  auto run = launch_walk<4>;
#else
  auto run = std::array{launch_walk<1>, launch_walk<2>, launch_walk<3>, launch_walk<4>}[a.key_panels - 1];
#endif
  auto run_first = run;
#ifdef PB_SM90
  if (getenv("KDA_DEEP") && a.key_panels == 2) run = launch_walk<2, 18>;  // TEMP
#endif
  const int cuts = a.segments.cuts;
  const Buffer cut_states = empty({cuts, a.heads, a.key_size, a.value_size}, walk.from.options(DType::fp32));
  Parameters p{.a = a,
               .from = walk.from,
               .first_state = walk.first_state.data<float>(),
               .cut_states = cut_states.data<float>(),
               .ahead = ahead};
  if (cuts > 0) {
    Parameters first = p;
    first.summarizes = true;
    first.column_panels = a.value_panels + (walk.is_backward ? 0 : a.key_panels);
    run_first(stream, first, cuts, walk.is_backward);
    carry(stream, a, walk.is_backward, p.cut_states);
  }
  p.to = heads_of<BFloat16>(walk.to);
  p.last_state = walk.last_state.data<float>();
  p.passages = walk.is_backward ? a.backward : a.forward;
  p.column_panels = a.value_panels;
  run(stream, p, Index{a.chunks.sequences} + cuts, walk.is_backward);
}

}  // namespace pb::cuda::chunkwise
