// The forward of `ttt`, with the weights in fp32 in shared memory. See ttt_sm90.cuh.
#include <pullback/backends/cuda/ttt/ttt_sm90.cuh>

namespace pb::cuda::sm90 {
namespace fast_weights {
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
  RegisterImage<size> masters[3][group_warps];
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
  const int warp = warp_index(), row = 16 * warp;
  Dots dots(shared.dots);
  const auto set_weight = [&](int i, const Square& w, int next_chunk) {
    shared.masters[i][warp].store(w);
    store(shared.w[i], row, rounded(w));
    if (a.steps) a.step(next_chunk).w[i].store(rounded(w));
  };

  Square u[3];
  read_matrices(u, p.first, shared.w);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    set_weight(i, u[i], a.chunks - a.updates());
    float* norms = a.norms[i] + Index{blockIdx.x} * size;
    Square squares = dots.by_column(i, u[i], u[i]);
    if (!p.norms_given[i] && (i == 1 ? threadIdx.x < 4 : threadIdx.x % 4 == 0)) {
      squares.for_each([&](float x, int r, int c) {
        if (i == 1 ? r == 0 : c == 0) norms[column_of(i, r, c)] = fast_sqrt(x);
      });
    }
    __syncthreads();
    if (threadIdx.x < size) shared.norms[i][threadIdx.x] = norms[threadIdx.x];
    __syncwarp();
    u[i] = {};
  }

  visit_tiles<false>(a, nullptr, shared.stages, [&](const Visit<false>& visit, Stage& stage) {
    if (!visit.updates) return store(visit.rows(a, p.o).from(row), apply(shared.w, stage.x), stage.y, row);
    Fragments<size> terms[3];
    find_terms(terms, shared.w, stage);
    start_ascent(u, terms, stage);
    finish<0>(u[0], u[1], u[2]);
    if (!visit.closes()) return;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (a.steps) a.step(visit.chunk).u[i].store(rounded(u[i]));
      const float normalizer = fast_reciprocal(fast_sqrt(dots.whole(u[i], u[i])) + update_eps);
      Square y = u[i];
      y.scale(normalizer);
      shared.masters[i][warp].add_to(y);
      const Square squares = dots.by_column(i, y, y);
      y.for_each([&](float& x, int r, int c) {
        x *= shared.norms[i][column_of(i, r, c)] * fast_reciprocal(fast_sqrt(squares.at[r][c]) + column_eps);
      });
      set_weight(i, y, visit.chunk + 1);
      u[i] = {};
    }
  });

#pragma unroll
  for (int i = 0; i < 3; ++i) shared.masters[i][warp].add_to(u[i]);
  write_matrices(p.last, u, shared.w);
}

}  // namespace
}  // namespace fast_weights

bool ttt_takes(const ops::Ttt& op) {
  const Index length = op.q.size(1), context = op.context_length();
  return op.q.dtype() == DType::bf16 && op.w0.size(1) == fast_weights::size && op.w0.size(2) == fast_weights::size &&
         op.muon_steps == 0 && op.q.size(0) > 0 && length + context > 0 && std::max(length, context) < 1 << 29;
}

void ttt(Stream stream, ops::Ttt& op) {
  using namespace fast_weights;
  if (op.wants_any_grad()) {
    op.steps = empty({op.q.size(0), Arguments::of(op).updates() + 1, sizeof(Step) / sizeof(BFloat16)}, op.q.options());
  }
  launch(train_and_apply, {op.q.size(0), group_threads, sizeof(Memory)}, stream,
         {Arguments::of(op),
          {op.w0.data<BFloat16>(), op.w1.data<BFloat16>(), op.w2.data<BFloat16>()},
          {op.w0_out.data<BFloat16>(), op.w1_out.data<BFloat16>(), op.w2_out.data<BFloat16>()},
          op.o.data<BFloat16>(),
          {op.n0.given(), op.n1.given(), op.n2.given()}});
}

}  // namespace pb::cuda::sm90
