// The forward of `ttt`, which carries the weights in fp32 from chunk to chunk. See ttt_on_chip.cuh.
#include <pullback/backends/cuda/ttt/ttt_on_chip.cuh>

namespace pb::cuda::PB_PATH::fast_weights {
namespace {

struct Parameters {
  Arguments a;
  const BFloat16* first[3];
  BFloat16 *last[3], *o;
  bool norms_given[3];
};

struct Memory {
  SquareTile w[3];
  Stage stages[2];
  SharedMasters masters;
  float norms[3][size];
  Dots::Memory dots;
};

/// o = (silu(q W0) * q W2) W1
__device__ __forceinline__ Fragments<size> apply(const SquareTile (&w)[3], const SquareTile& q) {
  Square gate, up, o;
  start_product(gate, view(q), view(w[0]).transposed());
  start_product(up, view(q), view(w[2]).transposed());
  finish<0>(gate, up);
  up.for_each([&](float& x, int r, int c) { x *= Silu(gate.at[r][c]).value; });
  start_product(o, rounded(up), view(w[1]));
  finish<0>(o);
  return rounded(o);
}

/// Two blocks share a processor.
__global__ void __launch_bounds__(group_threads, 2) train_and_apply(const __grid_constant__ Parameters p) {
  auto& shared = ptx::shared_memory<Memory>();
  const Arguments& a = p.a;
  const Walk walk(a);
  auto& masters = walk.masters(shared.masters).at;
  const int warp = warp_index(), row = 16 * warp;
  Dots dots(shared.dots);
  const auto set_weight = [&](int i, const Square& w, int next_chunk) {
    masters[i][warp].store(w);
    store(shared.w[i], row, rounded(w));
    if (a.steps) walk.step(next_chunk).w[i].store(rounded(w));
  };

  Square u[3];
  read_matrices(u, p.first, a.widths, walk.row, shared.w);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    set_weight(i, u[i], walk.first_chunk());
    Square squares = dots.by_column(i, u[i], u[i]);
    if (i == 1 ? threadIdx.x < 4 : threadIdx.x % 4 == 0) {
      squares.for_each([&](float x, int r, int c) {
        if (i == 1 ? r == 0 : c == 0) shared.norms[i][column_of(i, r, c)] = fast_sqrt(x);
      });
    }
    __syncthreads();
    if (float* norm = walk.norm(i)) {
      if (p.norms_given[i]) {
        shared.norms[i][threadIdx.x] = *norm;
      } else if (blockIdx.x < a.batch) {  // the first sequence
        *norm = shared.norms[i][threadIdx.x];
      }
    }
    __syncwarp();
    u[i] = {};
  }

  visit_tiles<false>(walk, nullptr, shared.stages, [&](const Visit<false>& visit, Stage& stage, auto /*release*/) {
    if (!visit.updates) return store(visit.rows(walk, p.o).from(row), apply(shared.w, stage.x), stage.y, row);
    Fragments<size> terms[3];
    find_terms(terms, shared.w, stage);
    start_ascent(u, terms, stage);
    finish<0>(u[0], u[1], u[2]);
    if (!visit.closes()) return;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (a.steps) walk.step(visit.chunk).u[i].store(rounded(u[i]));
      const float normalizer = fast_reciprocal(fast_sqrt(dots.whole(u[i], u[i])) + update_eps);
      Square y = u[i];
      y.scale(normalizer);
      masters[i][warp].add_to(y);
      const Square squares = dots.by_column(i, y, y);
      y.for_each([&](float& x, int r, int c) {
        x *= shared.norms[i][column_of(i, r, c)] * fast_reciprocal(fast_sqrt(squares.at[r][c]) + column_eps);
      });
      set_weight(i, y, visit.chunk + 1);
      u[i] = {};
    }
  });

#pragma unroll
  for (int i = 0; i < 3; ++i) masters[i][warp].add_to(u[i]);
  write_matrices(p.last, u, a.widths, shared.w);
}

}  // namespace
}  // namespace pb::cuda::PB_PATH::fast_weights

namespace pb::cuda {

template <>
void ttt_on_chip<PB_PATH::path>(Stream stream, ops::Ttt& op) {
  using namespace PB_PATH::fast_weights;
  if (op.wants_any_grad()) {
    const Shape shape{op.q.size(0), Arguments::of(op).steps_per_row(), sizeof(Step) / sizeof(BFloat16)};
    op.steps = empty(shape, op.q.options());
  }
  const Buffer masters = room_for_masters(op);
  launch(train_and_apply, {op.w0_out.size(0), PB_PATH::group_threads, sizeof(Memory)}, stream,
         {Arguments::of(op, masters),
          {op.w0.data<BFloat16>(), op.w1.data<BFloat16>(), op.w2.data<BFloat16>()},
          {op.w0_out.data<BFloat16>(), op.w1_out.data<BFloat16>(), op.w2_out.data<BFloat16>()},
          op.o.data<BFloat16>(),
          {op.n0.given(), op.n1.given(), op.n2.given()}});
}

}  // namespace pb::cuda
