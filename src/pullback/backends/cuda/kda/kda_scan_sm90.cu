// The serial part of `kda`: a walk along the chunks of a sequence, either way. See kda_sm90.cuh.
//
// The columns of the state do not affect each other, so a warpgroup takes 64 of them, and a head of 128 fills two
// processors. It works on transposes. Then S^T stays in fp32 accumulators, and it and every other intermediate is the
// left operand of the next product, straight from the registers.
//
// Where keys repeat, M takes differences that are then summed up again, so roundings would add up over a chunk. The
// walk waits for memory and not for products, so the operands at fault get a second product with their remainders.
#include <pullback/backends/cuda/kda/kda_sm90.cuh>

namespace pb::cuda::sm90 {
namespace {

constexpr int columns = 64;

using ByToken = WarpTile<16, chunk_size>;

template <int D>
struct Parameters {
  KdaArguments<D> a;
  TileMap<chunk_size, columns> from;
  Heads<BFloat16> to;
  const float* first_state;
  float* last_state;
};

template <int D>
struct Stage {
  Factors<D, Tile> factors;
  Tile<chunk_size, columns> from, to;
  Tile<columns, D> state;  ///< With `tokens`, the block's part of a `Passage`.
  Tile<columns, chunk_size> tokens;
};

template <int D>
struct Memory {
  Stage<D> stages[2];
  Barrier loaded[2];
};

template <int Cols>
__device__ __forceinline__ void scale_columns(WarpTile<16, Cols>& tile, const float* factors) {
  factors += tile.col(0);
  tile.for_each([&](float& x, int /*r*/, int c) { x *= column_value(factors, c); });
}

/// N = M beta (V - Kg S),  O = Qg S + Aqk N,  S' = gamma S + Kd^T N
template <int D>
__device__ __forceinline__ void step_forward(WarpTile<16, D>& state, Stage<D>& stage, int row, bool keeps) {
  const auto& f = stage.factors;
  Fragments<D> s = rounded(state);
  ByToken error, n, o;
  start_product(error, s, view(f.kg).transposed());
  start_product(o, s, view(f.qg).transposed());
  if (keeps) store(stage.state, row, s);
  const ByToken v = widened(load_transposed<chunk_size>(stage.from, 0, row));
  finish<1>(error);
  error.for_each([&](float& x, int r, int c) { x = v.at[r][c] - x; });
  scale_columns(error, f.beta);
  Fragments<chunk_size> e = rounded(error);
  start_product(n, e, view(f.m_transposed[0]));
  start_adding(n, e, view(f.m_transposed[1]));
  scale_columns(state, f.gamma);
  finish_after<0>(state, n, o);
  Fragments<chunk_size> high = rounded(n), low = remainder(n, high);
  start_adding(o, high, view(f.aqk).transposed());
  start_adding(o, low, view(f.aqk).transposed());
  start_adding(state, high, view(f.kd));
  start_adding(state, low, view(f.kd));
  if (keeps) store(stage.tokens, row, high);
  finish<2>(o);
  store_transposed(stage.to, 0, row, rounded(o));
  finish<0>(state);
}

/// Y = M^T (Aqk^T dO + Kd dS'),  dV = beta Y,  dS = gamma dS' + Qg^T dO - Kg^T dV
template <int D>
__device__ __forceinline__ void step_backward(WarpTile<16, D>& state, Stage<D>& stage, int row, bool keeps) {
  const auto& f = stage.factors;
  const auto d_o = view(stage.from).transposed();
  ByToken dn, y;
  Fragments<D> ds = rounded(state), ds_low = remainder(state, ds);
  start_product(dn, ds, view(f.kd).transposed());
  start_adding(dn, d_o, view(f.aqk));
  start_adding(dn, ds_low, view(f.kd).transposed());
  if (keeps) store(stage.state, row, ds);
  finish<0>(dn);
  Fragments<chunk_size> high = rounded(dn), low = remainder(dn, high);
  start_product(y, high, view(f.m_transposed[0]).transposed());
  start_adding(y, low, view(f.m_transposed[0]).transposed());
  start_adding(y, high, view(f.m_transposed[1]).transposed());
  scale_columns(state, f.gamma);
  finish_after<0>(state, y);
  start_adding(state, d_o, view(f.qg));
  if (keeps) store(stage.tokens, row, rounded(y));
  scale_columns(y, f.beta);
  store_transposed(stage.to, 0, row, rounded(y));
  y.for_each([](float& x, int /*r*/, int /*c*/) { x = -x; });
  high = rounded(y), low = remainder(y, high);
  start_adding(state, high, view(f.kg));
  start_adding(state, low, view(f.kg));
  finish<0>(state);
}

template <int D, bool Backward>
__global__ void __launch_bounds__(group_threads, 1) walk_chunks(const __grid_constant__ Parameters<D> p) {
  auto& shared = ptx::shared_memory<Memory<D>>();
  const KdaArguments<D>& a = p.a;
  const int state_index = static_cast<int>(blockIdx.x / (D / columns)), column = blockIdx.x % (D / columns) * columns;
  const int head = state_index % a.heads, row = 16 * warp_index();
  const Span sequence = a.chunks.sequence(state_index / a.heads);
  const int steps = (sequence.count + chunk_size - 1) / chunk_size;
  Passage<D>* const passages = Backward ? a.backward : a.forward;

  const auto chunk_at = [&](int n) { return Chunks::chunk_of(sequence, Backward ? steps - 1 - n : n); };
  const auto fetch = [&](int n) {
    if (n >= steps) return;
    const Span chunk = chunk_at(n);
    Stage<D>& stage = shared.stages[n % 2];
    shared.loaded[n % 2].arrive_expecting(sizeof(Factors<D>) + sizeof(stage.from));
    load_image(stage.factors, a.factors[a.item(chunk.slot, head)], shared.loaded[n % 2]);
    load(stage.from, p.from, {chunk.batch, chunk.first, head, column}, shared.loaded[n % 2]);
  };
  if (threadIdx.x == 0) {
    for (int n = 0; n < 2; ++n) {
      shared.loaded[n].init(1);
      fetch(n);
    }
  }

  WarpTile<16, D> state;
  const Index origin = Index{state_index} * D * D + state.col(0) * D + column + row + state.row(0);
  const auto offset = [&](int r, int c) { return origin + (c / 2 * 8 + c % 2) * D + 8 * r; };
  if (p.first_state) state.for_each([&](float& x, int r, int c) { x = p.first_state[offset(r, c)]; });
  __syncthreads();

  for (int n = 0; n < steps; ++n) {
    const Span chunk = chunk_at(n);
    Stage<D>& stage = shared.stages[n % 2];
    shared.loaded[n % 2].wait(n / 2);
    if (chunk.count < chunk_size) clear_rows<group_threads>(chunk.count, stage.from);
    Backward ? step_backward(state, stage, row, passages) : step_forward(state, stage, row, passages);
    wait_until_sent();  // the other stage is written next
    publish_stores();
    __syncthreads();
    if (row == 0 && elect_lane()) {
      fetch(n + 2);
      if (passages) {
        Passage<D>& passage = passages[a.item(chunk.slot, head)];
        for (int i = 0; i < D / 64; ++i) send(passage.state.chunk_at(0, 0, column, 8 * i), stage.state.bytes[i]);
        send(passage.tokens.chunk_at(0, 0, column, 0), stage.tokens);
      }
    }
    __syncwarp();
    if (p.to.data) {
      store<group_threads>({p.to.at(chunk.batch, chunk.first, head) + column, p.to.token_stride, chunk.count},
                           stage.to);
    }
  }
  if (p.last_state) state.for_each([&](float& x, int r, int c) { p.last_state[offset(r, c)] = x; });
  wait_until_sent();
}

}  // namespace

template <int D, bool Backward>
void scan(Stream stream, const KdaArguments<D>& a, const Walk& walk) {
  const Index blocks = Index{a.chunks.sequences} * a.heads * (D / columns);
  launch(walk_chunks<D, Backward>, {blocks, group_threads, sizeof(Memory<D>)}, stream,
         {a, {walk.from}, heads_of<BFloat16>(walk.to), walk.first_state.data<float>(), walk.last_state.data<float>()});
}

template void scan<64, false>(Stream, const KdaArguments<64>&, const Walk&);
template void scan<64, true>(Stream, const KdaArguments<64>&, const Walk&);
template void scan<128, false>(Stream, const KdaArguments<128>&, const Walk&);
template void scan<128, true>(Stream, const KdaArguments<128>&, const Walk&);

}  // namespace pb::cuda::sm90
