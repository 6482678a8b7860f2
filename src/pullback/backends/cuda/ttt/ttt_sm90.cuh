// What the two kernels of `ttt` share.
//
// One warpgroup takes a row of the batch through all its chunks, 64 tokens at a time. It holds W0^T, W1 and W2^T, and
// all that has their shape, with a row for each hidden unit. The hidden activations then come out transposed, and after
// their epilogue they are the left operands of the update, straight from the registers.
#pragma once

#include <pullback/backends/cuda/ttt/ttt_sm90.h>
#include <pullback/backends/ttt_schedule.h>

#include <pullback/backends/cuda/kit/logistic.cuh>
#include <pullback/backends/cuda/kit/product.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda::sm90::fast_weights {

inline constexpr int size = 64;
inline constexpr float update_eps = ops::Ttt::update_eps, column_eps = ops::Ttt::column_eps;

using Square = WarpTile<16, size>;
using SquareTile = Tile<size, size>;

/// A matrix in bf16, as the threads' registers hold it.
struct KeptSquare {
  uint4 at[size / 16][group_threads];

  __device__ __forceinline__ void store(const Fragments<size>& from) {
    const unsigned thread = ptx::thread_in_block();
#pragma unroll
    for (int k = 0; k < size / 16; ++k) {
      __stwb(&at[k][thread], uint4{from.at[k][0], from.at[k][1], from.at[k][2], from.at[k][3]});
    }
  }
  __device__ __forceinline__ Fragments<size> load() const {
    const unsigned thread = ptx::thread_in_block();
    Fragments<size> to;
#pragma unroll
    for (int k = 0; k < size / 16; ++k) {
      const uint4 four = at[k][thread];
      to.at[k][0] = four.x, to.at[k][1] = four.y, to.at[k][2] = four.z, to.at[k][3] = four.w;
    }
    return to;
  }
};

/// For the backward: the weights that enter an update, and its raw sums. One more holds the last weights.
struct Step {
  KeptSquare w[3], u[3];
};

/// The tokens of the sequence, or those of the context.
struct Tokens {
  int count;
  const BFloat16 *k, *v;
  const float* lr[3];
  BFloat16 *dk, *dv;
  float* dlr[3];
};

struct Arguments {
  Tokens own, context;
  int chunk_size, chunks;
  bool causal;
  const BFloat16* q;
  float* norms[3];
  Step* steps;

  __host__ __device__ int updates() const { return chunks + (context.count > 0 ? 1 : 0); }
  /// The block's step for a chunk. The context is chunk -1.
  __device__ Step& step(int chunk) const {
    return steps[Index{blockIdx.x} * (updates() + 1) + chunk + updates() - chunks];
  }

  static Arguments of(const ops::Ttt& op) {
    const auto tokens = [](const Field& k, const Field& v, const std::array<const Field*, 3>& lr) {
      return Tokens{k.defined() ? static_cast<int>(k.size(1)) : 0,
                    k.data<BFloat16>(),
                    v.data<BFloat16>(),
                    {lr[0]->data<float>(), lr[1]->data<float>(), lr[2]->data<float>()},
                    k.grad.data<BFloat16>(),
                    v.grad.data<BFloat16>(),
                    {lr[0]->grad.data<float>(), lr[1]->grad.data<float>(), lr[2]->grad.data<float>()}};
    };
    const ops::TttSchedule schedule(op);
    return {tokens(op.k, op.v, {&op.lr0, &op.lr1, &op.lr2}),
            tokens(op.ctx_k, op.ctx_v, {&op.ctx_lr0, &op.ctx_lr1, &op.ctx_lr2}),
            static_cast<int>(schedule.chunk_size()),
            static_cast<int>(schedule.chunks()),
            op.causal,
            op.q.data<BFloat16>(),
            {op.n0.data<float>(), op.n1.data<float>(), op.n2.data<float>()},
            reinterpret_cast<Step*>(op.steps.data<BFloat16>())};
  }
};

/// A tile of tokens, and what is done with it: they update the weights, or the weights are applied to them.
template <bool Backward>
struct Visit {
  int chunk, begin, end, first;
  bool updates;

  __device__ static Visit start(const Arguments& a) {
    return enter(a, Backward ? a.chunks - 1 : a.chunks - a.updates());
  }
  __device__ bool exists(const Arguments& a) const { return chunk < a.chunks && chunk >= a.chunks - a.updates(); }
  __device__ Visit next(const Arguments& a) const {
    if (!closes()) return {chunk, begin, end, first + size, updates};
    if (chunk >= 0 && updates == (a.causal == Backward)) return {chunk, begin, end, begin, !updates};
    return enter(a, Backward ? chunk - 1 : chunk + 1);
  }

  __device__ bool opens() const { return first == begin; }
  __device__ bool closes() const { return first + size >= end; }
  __device__ int count() const { return std::min(end - first, +size); }
  __device__ const Tokens& tokens(const Arguments& a) const { return chunk < 0 ? a.context : a.own; }
  /// Of the first token, in tensors with a row for each.
  __device__ Index offset(const Arguments& a) const { return Index{blockIdx.x} * tokens(a).count + first; }
  template <class T>
  __device__ GlobalRows<T> rows(const Arguments& a, T* tensor) const {
    return {tensor + offset(a) * size, size, count()};
  }

 private:
  __device__ static Visit enter(const Arguments& a, int chunk) {
    if (chunk < 0) return {chunk, 0, a.context.count, 0, true};
    const int begin = chunk * a.chunk_size;
    return {chunk, begin, std::min(begin + a.chunk_size, a.own.count), begin, a.causal == Backward};
  }
};

/// The inputs of a visit: k, v and the rates; or q, the cotangent of o and ones. Rows past the end are zeros.
struct Stage {
  SquareTile x, y;
  alignas(8) float rates[3][size];
};

/// Calls `f(visit, stage)` for each visit, while the inputs of the next arrive. `d_o` is null in the forward. What any
/// thread did in one call is complete and published in the next.
template <bool Backward, class F>
__device__ __forceinline__ void visit_tiles(const Arguments& a, const BFloat16* d_o, Stage (&stages)[2], F f) {
  const auto fetch = [&](const Visit<Backward>& visit, Stage& stage) {
    const Tokens& tokens = visit.tokens(a);
    stage.x.load_async<group_threads>(visit.rows(a, visit.updates ? tokens.k : a.q));
    if (visit.updates || Backward) stage.y.load_async<group_threads>(visit.rows(a, visit.updates ? tokens.v : d_o));
    const int token = static_cast<int>(ptx::thread_in_block());
    const bool real = token < visit.count();
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (token >= size) continue;
      if (visit.updates) {
        ptx::copy_word_async(&stage.rates[i][token], tokens.lr[i] + visit.offset(a) + (real ? token : 0), real);
      } else {
        stage.rates[i][token] = 1;
      }
    }
    __syncwarp();
  };
  auto visit = Visit<Backward>::start(a);
  fetch(visit, stages[0]);
  for (int current = 0; visit.exists(a); current ^= 1) {
    ptx::wait_for_copies();
    publish_stores();
    __syncthreads();
    if (const auto next = visit.next(a); next.exists(a)) fetch(next, stages[current ^ 1]);
    f(visit, stages[current]);
    visit = visit.next(a);
  }
}

/// `column_value`, from the start of the array.
__device__ __forceinline__ float of_column(const float* values, int c) {
  return column_value(values + threadIdx.x % 4 * 2, c);
}

/// The left operands of `start_ascent`: (l0 P)^T, (l1 H)^T and (l2 R)^T.
__device__ __forceinline__ void find_terms(Fragments<size> (&terms)[3], const SquareTile (&w)[3], const Stage& stage) {
  Square a, b, c;
  start_product(a, view(w[0]), view(stage.x).transposed());
  start_product(b, view(w[2]), view(stage.x).transposed());
  start_product(c, view(w[1]), view(stage.y).transposed());
  finish<0>(a, b, c);
  a.for_each([&](float& first, int r, int t) {
    const Silu s(first);
    const float up = b.at[r][t], back = c.at[r][t];
    first = of_column(stage.rates[0], t) * back * up * s.slope;
    b.at[r][t] = of_column(stage.rates[1], t) * s.value * up;
    c.at[r][t] = of_column(stage.rates[2], t) * s.value * back;
  });
  terms[0] = rounded(a), terms[1] = rounded(b), terms[2] = rounded(c);
}

/// sums += the gradient of sum_t rate_t <f(x_t), y_t> by each weight. That is an update's U, and with q and the
/// cotangent of o it is the VJP of applying the weights.
__device__ __forceinline__ void start_ascent(Square (&sums)[3], Fragments<size> (&terms)[3], const Stage& stage) {
#pragma unroll
  for (int i = 0; i < 3; ++i) start_adding(sums[i], terms[i], view(i == 1 ? stage.y : stage.x));
}

/// Writes the sum of each of a warp's columns. Each exchange halves the columns that a lane still looks after.
template <int Cols>
__device__ __forceinline__ void write_column_sums(float* to, const WarpTile<16, Cols>& tile) {
  float sums[Cols / 4];
#pragma unroll
  for (int c = 0; c < Cols / 4; ++c) sums[c] = tile.at[0][c] + tile.at[1][c];
  int first = 0;
#pragma unroll
  for (int round = 0; round < 3; ++round) {
    const int distance = 16 >> round, count = Cols / 8 >> round;
    const bool upper = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int c = 0; c < Cols / 8; ++c) {
      if (c >= count) continue;
      const float low = sums[c], high = sums[c + count];
      sums[c] = (upper ? high : low) + __shfl_xor_sync(~0U, upper ? low : high, distance);
    }
    first += upper ? count : 0;
  }
#pragma unroll
  for (int c = 0; c < Cols / 32; ++c) to[tile.col(first + c)] = sums[c];
}

/// Sums of the elementwise product of two matrices, in a fixed order. All threads must call.
class Dots {
 public:
  struct Memory {
    alignas(8) float shares[2][group_warps][size];  ///< Used in turn, so that one barrier serves each sum.
  };

  __device__ explicit Dots(Memory& shared) : shared_(shared) {}

  __device__ __forceinline__ float whole(const Square& a, const Square& b) {
    Square both = product(a, b);
    float sum = 0;
    both.for_each([&](float x, int /*r*/, int /*c*/) { sum += x; });
    auto& shares = shared_.shares[turn_ ^= 1];
    shares[threadIdx.x / 32][threadIdx.x % 32] = warp_reduce<Sum>(sum);
    __syncthreads();
    return shares[0][0] + shares[1][0] + shares[2][0] + shares[3][0];
  }

  /// For each element, the sum over what is its column in the op's matrix i: here, only W1 is not transposed.
  __device__ __forceinline__ Square by_column(int i, const Square& a, const Square& b) {
    Square both = product(a, b);
    if (i == 1) {
      auto& shares = shared_.shares[turn_ ^= 1];
      write_column_sums(shares[threadIdx.x / 32], both);
      __syncthreads();
      both.for_each([&](float& x, int /*r*/, int c) {
        x = of_column(shares[0], c) + of_column(shares[1], c) + of_column(shares[2], c) + of_column(shares[3], c);
      });
    } else {
      float sums[2] = {};
      both.for_each([&](float x, int r, int /*c*/) { sums[r] += x; });
      sums[0] = warp_reduce<Sum, 4>(sums[0]), sums[1] = warp_reduce<Sum, 4>(sums[1]);
      both.for_each([&](float& x, int r, int /*c*/) { x = sums[r]; });
    }
    return both;
  }

 private:
  __device__ __forceinline__ static Square product(Square a, const Square& b) {
    a.for_each([&](float& x, int r, int c) { x *= b.at[r][c]; });
    return a;
  }

  Memory& shared_;
  int turn_ = 0;
};

/// The column of the op's matrix i that a lane's element [r][c] belongs to.
__device__ __forceinline__ int column_of(int i, int r, int c) {
  const int lane = static_cast<int>(threadIdx.x % 32), warp = static_cast<int>(threadIdx.x / 32);
  return i == 1 ? c / 2 * 8 + lane % 4 * 2 + c % 2 : 16 * warp + 8 * r + lane / 4;
}

/// Reads the block's three matrices through `tiles`, which are free again on return. An absent one is zero.
__device__ __forceinline__ void read_matrices(Square (&to)[3], const BFloat16* const (&from)[3],
                                              SquareTile (&tiles)[3]) {
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (from[i]) tiles[i].load_async<group_threads>({from[i] + Index{blockIdx.x} * size * size, size, size});
  }
  ptx::wait_for_copies();
  __syncthreads();
  const int row = 16 * warp_index();
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    to[i] = from[i] ? widened(i == 1 ? load_rows(tiles[i], row) : load_transposed<size>(tiles[i], 0, row)) : Square{};
  }
  __syncthreads();
}

/// The reverse of that. The tiles may still be in use on entry.
__device__ __forceinline__ void write_matrices(BFloat16* const (&to)[3], const Square (&from)[3],
                                               SquareTile (&tiles)[3]) {
  __syncthreads();
  const int row = 16 * warp_index();
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    i == 1 ? store(tiles[i], row, rounded(from[i])) : store_transposed(tiles[i], 0, row, rounded(from[i]));
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (to[i]) store<group_threads>({to[i] + Index{blockIdx.x} * size * size, size, size}, tiles[i]);
  }
}

}  // namespace pb::cuda::sm90::fast_weights
