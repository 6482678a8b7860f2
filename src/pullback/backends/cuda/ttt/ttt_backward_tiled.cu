// The backward of `ttt`, which carries the weights' cotangents G in fp32 from the last chunk to the first. See
// ttt_on_chip.cuh. The gradients of tokens sum over hidden units, which the warps hold in parts, so the operands of
// those products pass through shared memory. An update has six. To stay within 99 KB, sm80 takes them three at a time,
// beside one stage of inputs.
#include <pullback/backends/cuda/kit/sum.h>

#include <pullback/backends/cuda/ttt/ttt_on_chip.cuh>

namespace pb::cuda::PB_PATH::fast_weights {
namespace {

struct Parameters {
  Arguments a;
  const BFloat16 *d_last[3], *d_o;
  BFloat16 *d_first[3], *dq;
};

/// Arrays of three go by the weight that they belong to.
struct Memory {
  SquareTile w[3], du[3];
  SquareTile left[on_hopper ? 7 : 3];  ///< The left operands that make dq, dk and dv, transposed.
  Stage stages[on_hopper ? 2 : 1];
  float norms[3][size], dlr[3][group_warps][size];
  Dots::Memory dots;
  SharedMasters g;
};

/// Places in `left`: of the second three operands of an update, and of the tile through which results leave.
constexpr int second_three = on_hopper ? 3 : 0, outgoing = on_hopper ? 6 : 1;

/// A warp's rows of G.
struct Cotangents {
  Masters& all;
  int warp;

  __device__ __forceinline__ Square get(int i) const {
    Square result;
    all.at[i][warp].add_to(result);
    return result;
  }
  __device__ __forceinline__ void set(int i, const Square& g) const { all.at[i][warp].store(g); }
  __device__ __forceinline__ void set(const Square (&g)[3]) const { set(0, g[0]), set(1, g[1]), set(2, g[2]); }
};

/// Takes G back through the rescaling of the columns and of U, and leaves W and dU in shared memory.
__device__ __forceinline__ void open_update(const Step& step, Memory& shared, Cotangents cotangents, Dots& dots) {
  const int row = 16 * cotangents.warp;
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
    Square g = cotangents.get(i);
    const Square squares = dots.by_column(i, y, y), along = dots.by_column(i, g, y);
    g.for_each([&](float& x, int r, int c) {
      const float length = fast_sqrt(squares.at[r][c]), inverse = fast_reciprocal(length + column_eps);
      const float radial = length > 0 ? along.at[r][c] * inverse * fast_reciprocal(length) : 0;
      x = shared.norms[i][column_of(i, r, c)] * inverse * fmaf(-y.at[r][c], radial, x);
    });
    cotangents.set(i, g);
    const float dot = dots.whole(g, u), radial = norm > 0 ? dot * normalizer * fast_reciprocal(norm) : 0;
    u.for_each([&](float& x, int r, int c) { x = normalizer * fmaf(-x, radial, g.at[r][c]); });
    store(shared.du[i], row, rounded(u));
  }
  publish_stores();
  __syncthreads();
}

/// The epilogue of 32 tokens of an update. With more, its six products and their results would not fit the registers.
/// It leaves (l0 P)^T, (l1 H)^T and (l2 R)^T in shared memory, and shifts the cotangents of A^T, C^T and B^T into
/// `hidden` from the right, so that the loop round it need not be unrolled.
__device__ __forceinline__ void differentiate_hidden(Fragments<size> (&hidden)[3], Memory& shared, const Stage& stage,
                                                     int first, int warp) {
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
    store(shared.left[i], 16 * warp, rounded(terms[i]), first);
    const Fragments<32> fresh = rounded(own[i]);
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      hidden[i].at[j / 4][j % 4] = hidden[i].at[2 + j / 4][j % 4];
      hidden[i].at[2 + j / 4][j % 4] = fresh.at[j / 4][j % 4];
    }
    write_column_sums(shared.dlr[i][warp] + first, z[i]);
  }
}

__global__ void __launch_bounds__(group_threads, 1) undo_steps(const __grid_constant__ Parameters p) {
  auto& shared = ptx::shared_memory<Memory>();
  const Walk walk(p.a);
  const int warp = warp_index(), row = 16 * warp;
  const Cotangents cotangents{walk.masters(shared.g), warp};
  Dots dots(shared.dots);
  Square ends[3];
  read_matrices(ends, p.d_last, p.a.widths, blockIdx.x, shared.w);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    cotangents.set(i, ends[i]);
    const float* norm = walk.norm(i);
    if (threadIdx.x < size) shared.norms[i][threadIdx.x] = norm ? *norm : 0;
    __syncwarp();
    // Every other apply used the weights that the update before it in this walk leaves here.
    if (!p.a.causal) store(shared.w[i], row, walk.step(walk.sequence.chunks).w[i].load());
  }

  visit_tiles<true>(walk, p.d_o, shared.stages, [&](const Visit<true>& visit, Stage& stage, auto release) {
    const auto write = [&](BFloat16* to, const Square& from) {
      if (to) store(visit.rows(walk, to).from(row), rounded(from), shared.left[outgoing], row);
    };
    const auto by_token = [&](int i) { return view(shared.left[i]).transposed(); };
    // Adds the last products that read the stage to G, and shows all warps what they have stored in `left`.
    Square g[3];
    const auto ascend = [&](Fragments<size>(&terms)[3]) {
#pragma unroll
      for (int i = 0; i < 3; ++i) g[i] = cotangents.get(i);
      start_ascent(g, terms, stage);
      if constexpr (!on_hopper) cotangents.set(g);
      publish_stores();
      __syncthreads();
      release();
    };
    if (!visit.updates) {
      Fragments<size> terms[3];
      find_terms(terms, shared.w, stage);
      store(shared.left[0], row, terms[0]);
      store(shared.left[2], row, terms[2]);
      ascend(terms);
      Square dq;
      start_product(dq, by_token(0), view(shared.w[0]));
      start_adding(dq, by_token(2), view(shared.w[2]));
      finish<2>(g[0], g[1], g[2]);
      if constexpr (on_hopper) cotangents.set(g);
      finish<0>(dq);
      return write(p.dq, dq);
    }

    if (visit.opens()) open_update(walk.step(visit.chunk), shared, cotangents, dots);
    if (visit.closes() && visit.chunk > walk.first_chunk()) prefetch<group_threads>(walk.step(visit.chunk - 1));
    Fragments<size> hidden[3] = {};
#pragma unroll 1
    for (int first = 0; first < size; first += 32) differentiate_hidden(hidden, shared, stage, first, warp);
    const auto store_hidden = [&] {
#pragma unroll
      for (int i = 0; i < 3; ++i) store(shared.left[second_three + i], row, hidden[i]);
    };
    if constexpr (on_hopper) store_hidden();
    ascend(hidden);
    Square dk, dv;
    start_product(dk, by_token(0), view(shared.du[0]));
    start_product(dv, by_token(1), view(shared.du[1]));
    start_adding(dk, by_token(2), view(shared.du[2]));
    if constexpr (!on_hopper) {
      __syncthreads();
      store_hidden();
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 3; ++i) start_adding(i == 1 ? dv : dk, by_token(second_three + i), view(shared.w[i]));
    const Tokens& tokens = visit.tokens(walk);
    const int thread = static_cast<int>(ptx::thread_in_block());
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (!tokens.dlr[i] || thread >= visit.count()) continue;
      const auto& shares = shared.dlr[i];
      tokens.dlr[i][visit.offset<float>(walk) + thread] =
          shares[0][thread] + shares[1][thread] + shares[2][thread] + shares[3][thread];
    }
    __syncwarp();
    finish<6>(g[0], g[1], g[2]);
    if constexpr (on_hopper) cotangents.set(g);
    finish<0>(dk, dv);
    if constexpr (!on_hopper) __syncthreads();
    write(tokens.dk, dk);
    write(tokens.dv, dv);
  });
#pragma unroll
  for (int i = 0; i < 3; ++i) ends[i] = cotangents.get(i);
  write_matrices(p.d_first, ends, p.a.widths, shared.w);
}

}  // namespace
}  // namespace pb::cuda::PB_PATH::fast_weights

namespace pb::cuda {

template <>
void ttt_on_chip_vjp<PB_PATH::path>(Stream stream, const ops::Ttt& whole) {
  using namespace PB_PATH::fast_weights;
  // Packed sequences share the first weights and the context. Each leaves a share of their gradients, to be summed.
  ops::Ttt op = whole;
  std::vector<std::pair<Buffer, Buffer>> sums;
  for (Field* input :
       std::array<Field*, 8>{&op.w0, &op.w1, &op.w2, &op.ctx_k, &op.ctx_v, &op.ctx_lr0, &op.ctx_lr1, &op.ctx_lr2}) {
    if (op.sequences() == 1 || !input->grad.defined()) continue;
    const Buffer shares = empty({op.sequences(), input->numel()}, input->grad.options());
    sums.emplace_back(std::exchange(input->grad, shares), shares);
  }
  const auto gradient = [](const Field& field) { return field.grad.data<BFloat16>(); };
  const Buffer masters = room_for_masters(op);
  launch(undo_steps, {op.w0_out.size(0), PB_PATH::group_threads, sizeof(Memory)}, stream,
         {Arguments::of(op, masters),
          {gradient(op.w0_out), gradient(op.w1_out), gradient(op.w2_out)},
          gradient(op.o),
          {gradient(op.w0), gradient(op.w1), gradient(op.w2)},
          gradient(op.q)});
  for (const auto& [total, shares] : sums) sum_into(stream, total, shares, ops::Reduction(shares.shape(), {0}));
}

}  // namespace pb::cuda
