// The backward of `ttt`, with the weights' cotangents G in fp32 in shared memory from the last chunk to the first. See
// ttt_sm90.cuh.
#include <pullback/backends/cuda/ttt/ttt_sm90.cuh>

namespace pb::cuda::sm90 {
namespace fast_weights {
namespace {

struct Parameters {
  Arguments a;
  const BFloat16 *d_last[3], *d_o;
  BFloat16 *d_first[3], *dq;
};

/// Arrays of three go by the weight that they belong to.
struct Memory {
  SquareTile w[3], du[3];
  SquareTile terms[3];   ///< (l0 P)^T, (l1 H)^T and (l2 R)^T, which make U.
  SquareTile hidden[3];  ///< The cotangents of A^T, C^T and B^T, which the weights make.
  SquareTile scratch;
  Stage stages[2];
  float norms[3][size], dlr[3][group_warps][size];
  Dots::Memory dots;
  RegisterImage<size> g[3][group_warps];

  __device__ __forceinline__ Square cotangent(int i, int warp) const {
    Square result;
    g[i][warp].add_to(result);
    return result;
  }
  __device__ __forceinline__ void add_cotangents(Square (&terms)[3], int warp) {
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      g[i][warp].add_to(terms[i]);
      g[i][warp].store(terms[i]);
    }
  }
};

/// Takes G back through the rescaling of the columns and of U, and leaves W and dU in shared memory.
__device__ __forceinline__ void open_update(const Step& step, Memory& shared, Dots& dots, int row) {
  const Fragments<size> weights[3]{step.w[0].load(), step.w[1].load(), step.w[2].load()};
  const Fragments<size> sums[3]{step.u[0].load(), step.u[1].load(), step.u[2].load()};
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    store(shared.w[i], row, weights[i]);
    store(shared.du[i], row, sums[i]);
  }
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    Square u = widened(load_rows(shared.du[i], row));
    const float norm = fast_sqrt(dots.whole(u, u)), normalizer = fast_reciprocal(norm + update_eps);
    Square y = widened(load_rows(shared.w[i], row));
    y.for_each([&](float& x, int r, int c) { x = fmaf(u.at[r][c], normalizer, x); });
    Square g = shared.cotangent(i, row / 16);
    const Square squares = dots.by_column(i, y, y), along = dots.by_column(i, g, y);
    g.for_each([&](float& x, int r, int c) {
      const float length = fast_sqrt(squares.at[r][c]), inverse = fast_reciprocal(length + column_eps);
      const float radial = length > 0 ? along.at[r][c] * inverse * fast_reciprocal(length) : 0;
      x = shared.norms[i][column_of(i, r, c)] * inverse * fmaf(-y.at[r][c], radial, x);
    });
    shared.g[i][row / 16].store(g);
    const float dot = dots.whole(g, u), radial = norm > 0 ? dot * normalizer * fast_reciprocal(norm) : 0;
    u.for_each([&](float& x, int r, int c) { x = normalizer * fmaf(-x, radial, g.at[r][c]); });
    store(shared.du[i], row, rounded(u));
  }
  publish_stores();
  __syncthreads();
}

/// The epilogue of 32 tokens of an update. With more, its six products and their results would not fit the registers.
__device__ __forceinline__ void differentiate_hidden(Memory& shared, const Stage& stage, int first, int warp) {
  using Half = WarpTile<16, 32>;
  Half own[3], z[3];  // A^T, C^T, B^T; and the same products with dU in place of W
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const auto tokens = view(i == 1 ? stage.y : stage.x).rows<32>(first).transposed();
    start_product(own[i], view(shared.w[i]), tokens);
    start_product(z[i], view(shared.du[i]), tokens);
  }
  finish<0>(own[0], own[1], own[2], z[0], z[1], z[2]);
  Half terms[3];
  own[0].for_each([&](float& a, int r, int t) {
    const Silu s(a);
    const float c = own[1].at[r][t], b = own[2].at[r][t], plain[3]{c * b * s.slope, s.value * b, c * s.value};
    float d[3];  // of P, H and R
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      const float rate = of_column(stage.rates[i] + first, t);
      terms[i].at[r][t] = rate * plain[i];
      d[i] = rate * z[i].at[r][t];
      z[i].at[r][t] *= plain[i];
    }
    a = d[0] * c * b * s.curvature + (d[2] * c + d[1] * b) * s.slope;
    own[1].at[r][t] = d[0] * s.slope * b + d[2] * s.value;
    own[2].at[r][t] = d[0] * s.slope * c + d[1] * s.value;
  });
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    store(shared.terms[i], 16 * warp, rounded(terms[i]), first);
    store(shared.hidden[i], 16 * warp, rounded(own[i]), first);
    write_column_sums(shared.dlr[i][warp] + first, z[i]);
  }
}

__global__ void __launch_bounds__(group_threads, 1) undo_steps(const __grid_constant__ Parameters p) {
  auto& shared = ptx::shared_memory<Memory>();
  const Arguments& a = p.a;
  const int warp = warp_index(), row = 16 * warp;
  Dots dots(shared.dots);
  Square ends[3];
  read_matrices(ends, p.d_last, shared.w);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    shared.g[i][warp].store(ends[i]);
    if (threadIdx.x < size) shared.norms[i][threadIdx.x] = a.norms[i][Index{blockIdx.x} * size + threadIdx.x];
    __syncwarp();
    // Every other apply used the weights that the update before it in this walk leaves here.
    if (!a.causal) store(shared.w[i], row, a.step(a.chunks).w[i].load());
  }

  visit_tiles<true>(a, p.d_o, shared.stages, [&](const Visit<true>& visit, Stage& stage) {
    const auto write = [&](BFloat16* to, const Square& from) {
      if (to) store(visit.rows(a, to).from(row), rounded(from), shared.scratch, row);
    };
    const auto by_token = [](const SquareTile& tile) { return view(tile).transposed(); };
    if (!visit.updates) {
      Square g[3];
      Fragments<size> terms[3];
      find_terms(terms, shared.w, stage);
      store(shared.terms[0], row, terms[0]);
      store(shared.terms[2], row, terms[2]);
      start_ascent(g, terms, stage);
      publish_stores();
      __syncthreads();
      Square dq;
      start_product(dq, by_token(shared.terms[0]), view(shared.w[0]));
      start_adding(dq, by_token(shared.terms[2]), view(shared.w[2]));
      finish<0>(dq, g[0], g[1], g[2]);
      shared.add_cotangents(g, warp);
      return write(p.dq, dq);
    }

    if (visit.opens()) open_update(a.step(visit.chunk), shared, dots, row);
    if (visit.closes() && visit.chunk > a.chunks - a.updates() && warp == 0 && elect_lane())
      prefetch(a.step(visit.chunk - 1));
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < size; first += 32) differentiate_hidden(shared, stage, first, warp);
    publish_stores();
    __syncthreads();
    Square dk, dv, g[3];
    start_product(dk, by_token(shared.terms[0]), view(shared.du[0]));
    start_product(dv, by_token(shared.terms[1]), view(shared.du[1]));
    start_adding(dk, by_token(shared.terms[2]), view(shared.du[2]));
#pragma unroll
    for (int i = 0; i < 3; ++i) start_adding(i == 1 ? dv : dk, by_token(shared.hidden[i]), view(shared.w[i]));
#pragma unroll
    for (int i = 0; i < 3; ++i) start_product(g[i], view(shared.hidden[i]), view(i == 1 ? stage.y : stage.x));
    const Tokens& tokens = visit.tokens(a);
    const int thread = static_cast<int>(ptx::thread_in_block());
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (!tokens.dlr[i] || thread >= visit.count()) continue;
      const auto& shares = shared.dlr[i];
      tokens.dlr[i][visit.offset(a) + thread] =
          shares[0][thread] + shares[1][thread] + shares[2][thread] + shares[3][thread];
    }
    __syncwarp();
    finish<0>(dk, dv, g[0], g[1], g[2]);
    shared.add_cotangents(g, warp);
    write(tokens.dk, dk);
    write(tokens.dv, dv);
  });
#pragma unroll
  for (int i = 0; i < 3; ++i) ends[i] = shared.cotangent(i, warp);
  write_matrices(p.d_first, ends, shared.w);
}

}  // namespace
}  // namespace fast_weights

void ttt_vjp(Stream stream, ops::Ttt& op) {
  using namespace fast_weights;
  const auto gradient = [](const Field& field) { return field.grad.data<BFloat16>(); };
  launch(undo_steps, {op.q.size(0), group_threads, sizeof(Memory)}, stream,
         {Arguments::of(op),
          {gradient(op.w0_out), gradient(op.w1_out), gradient(op.w2_out)},
          gradient(op.o),
          {gradient(op.w0), gradient(op.w1), gradient(op.w2)},
          gradient(op.q)});
}

}  // namespace pb::cuda::sm90
