// What the two kernels of `ttt` share.
//
// One warpgroup takes a sequence through all its chunks, 64 tokens at a time. It holds W0^T, W1 and W2^T, and
// all that has their shape, with a row for each hidden unit. The hidden activations then come out transposed, and after
// their epilogue they are the left operands of the update, straight from the registers.
// Smaller heads are filled up with zeros as they are loaded. Channels and units of zeros stay so, and add to no norm.
#pragma once

#include <pullback/backends/cuda/ttt/ttt_on_chip.h>

#include <pullback/backends/cuda/kit/logistic.cuh>
#include <pullback/backends/cuda/kit/product.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/reduce.cuh>
#include <pullback/backends/cuda/ttt/ttt_sequences.cuh>

namespace pb::cuda::PB_PATH::fast_weights {

using cuda::fast_weights::Sequences;

inline constexpr int size = ttt_on_chip_size;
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

/// The weights or their cotangents in fp32, of which each thread touches only its own share. Hopper has room for them
/// in shared memory. Elsewhere they lie in global memory, and stay in the L2 cache.
struct Masters {
  RegisterImage<size> at[3][group_warps];
};
using SharedMasters = std::array<Masters, on_hopper ? 1 : 0>;

/// The tokens of a batch row, or those of its context.
struct Tokens {
  int count;
  const BFloat16 *k, *v;
  const float* lr[3];
  BFloat16 *dk, *dv;
  float* dlr[3];
};

/// The op's sizes, which are `size` at most.
struct Widths {
  int d, dh;

  __device__ int cols(int i) const { return i == 1 ? d : dh; }
  /// Entry `index` of a batch of matrices like weight i.
  template <class T>
  __device__ GlobalRows<T> matrix(int i, T* batch, Index index) const {
    return {batch + index * d * dh, cols(i), i == 1 ? dh : d, cols(i)};
  }
};

struct Arguments {
  Widths widths;
  Tokens own, context;
  Sequences sequences;
  int batch;
  bool causal;
  const BFloat16* q;
  float* norms[3];
  Step* steps;
  Masters* masters;

  __host__ __device__ int context_updates() const { return context.count > 0 ? 1 : 0; }
  /// A sequence takes one for each of its slots, one for the context and one for its last weights.
  __host__ __device__ Index steps_per_row() const {
    return (sequences.tokens + sequences.chunk_size - 1) / sequences.chunk_size +
           Index{sequences.count} * (2 + context_updates()) - 1;
  }

  static Arguments of(const ops::Ttt& op, const Buffer& masters = {}) {
    const auto tokens = [](const Field& k, const Field& v, const std::array<const Field*, 3>& lr) {
      return Tokens{k.defined() ? static_cast<int>(k.size(1)) : 0,
                    k.data<BFloat16>(),
                    v.data<BFloat16>(),
                    {lr[0]->data<float>(), lr[1]->data<float>(), lr[2]->data<float>()},
                    k.grad.data<BFloat16>(),
                    v.grad.data<BFloat16>(),
                    {lr[0]->grad.data<float>(), lr[1]->grad.data<float>(), lr[2]->grad.data<float>()}};
    };
    return {{static_cast<int>(op.w0.size(1)), static_cast<int>(op.w0.size(2))},
            tokens(op.k, op.v, {&op.lr0, &op.lr1, &op.lr2}),
            tokens(op.ctx_k, op.ctx_v, {&op.ctx_lr0, &op.ctx_lr1, &op.ctx_lr2}),
            Sequences::of(op),
            static_cast<int>(op.q.size(0)),
            op.causal,
            op.q.data<BFloat16>(),
            {op.n0.data<float>(), op.n1.data<float>(), op.n2.data<float>()},
            reinterpret_cast<Step*>(op.steps.data<BFloat16>()),
            reinterpret_cast<Masters*>(masters.data<float>())};
  }
};

inline Buffer room_for_masters(const ops::Ttt& op) {
  if (on_hopper) return {};
  return empty({op.w0_out.size(0), sizeof(Masters) / sizeof(float)}, op.q.options(DType::fp32));
}

/// A block's work: block n B + b takes sequence n of batch row b. The context is chunk -1.
struct Walk {
  const Arguments& a;
  int row;
  Sequences::Sequence sequence;
  int first_step;  ///< That of chunk 0.

  __device__ __forceinline__ explicit Walk(const Arguments& arguments) : a(arguments) {
    const int n = static_cast<int>(blockIdx.x) / a.batch, context = a.context_updates();
    row = static_cast<int>(blockIdx.x) - n * a.batch;
    sequence = a.sequences[n];
    first_step = static_cast<int>(row * a.steps_per_row() + sequence.slot + n * (1 + context) + context);
  }

  __device__ Step& step(int chunk) const { return a.steps[first_step + chunk]; }
  __device__ int first_chunk() const { return -a.context_updates(); }
  /// The norm of this thread's column of weight i; null if there is none.
  __device__ float* norm(int i) const {
    const int cols = a.widths.cols(i);
    return threadIdx.x < cols ? a.norms[i] + Index{row} * cols + threadIdx.x : nullptr;
  }
  __device__ Masters& masters(SharedMasters& shared) const {
    if constexpr (on_hopper)
      return shared[0];
    else
      return a.masters[blockIdx.x];
  }
};

/// A tile of tokens, and what is done with it: they update the weights, or the weights are applied to them.
template <bool Backward>
struct Visit {
  int chunk, begin, end, first;
  bool updates;

  __device__ static Visit start(const Walk& walk) {
    return enter(walk, Backward ? walk.sequence.chunks - 1 : walk.first_chunk());
  }
  __device__ bool exists(const Walk& walk) const {
    return Backward ? chunk >= walk.first_chunk() : chunk < walk.sequence.chunks;
  }
  __device__ Visit next(const Walk& walk) const {
    if (!closes()) return {chunk, begin, end, first + size, updates};
    if (chunk >= 0 && updates == (walk.a.causal == Backward)) return {chunk, begin, end, begin, !updates};
    return enter(walk, Backward ? chunk - 1 : chunk + 1);
  }

  __device__ bool opens() const { return first == begin; }
  __device__ bool closes() const { return first + size >= end; }
  __device__ int count() const { return std::min(end - first, +size); }
  __device__ const Tokens& tokens(const Walk& walk) const { return chunk < 0 ? walk.a.context : walk.a.own; }
  /// Of the first token, in tensors of T with a row for each. Sequences read one context, and write gradients apart.
  template <class T>
  __device__ Index offset(const Walk& walk) const {
    return Index{chunk < 0 && !std::is_const_v<T> ? static_cast<int>(blockIdx.x) : walk.row} * tokens(walk).count +
           first;
  }
  template <class T>
  __device__ GlobalRows<T> rows(const Walk& walk, T* tensor) const {
    const int d = walk.a.widths.d;
    return {tensor + offset<T>(walk) * d, d, count(), d};
  }

 private:
  __device__ static Visit enter(const Walk& walk, int chunk) {
    if (chunk < 0) return {chunk, 0, walk.a.context.count, 0, true};
    const int chunk_size = walk.a.sequences.chunk_size, begin = walk.sequence.first + chunk * chunk_size;
    return {chunk, begin, std::min(begin + chunk_size, walk.sequence.end), begin, walk.a.causal == Backward};
  }
};

/// The inputs of a visit: k, v and the rates; or q, the cotangent of o and ones. Rows past the end are zeros.
struct Stage {
  SquareTile x, y;
  alignas(8) float rates[3][size];
};

/// Calls `f(visit, stage, release)` for each visit, while the inputs of the next arrive. With one stage, they set out
/// when `f` calls `release()`, after a barrier that follows its last read of the stage. `d_o` is null in the forward.
/// What any thread did in one call is complete and published in the next.
template <bool Backward, int Stages, class F>
__device__ __forceinline__ void visit_tiles(const Walk& walk, const BFloat16* d_o, Stage (&stages)[Stages], F f) {
  const auto fetch = [&](const Visit<Backward>& visit, Stage& stage) {
    if (!visit.exists(walk)) return;
    const Tokens& tokens = visit.tokens(walk);
    stage.x.load_async<group_threads>(visit.rows(walk, visit.updates ? tokens.k : walk.a.q));
    if (visit.updates || Backward) stage.y.load_async<group_threads>(visit.rows(walk, visit.updates ? tokens.v : d_o));
    const int token = static_cast<int>(ptx::thread_in_block());
    const bool real = token < visit.count();
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      if (token >= size) continue;
      if (visit.updates) {
        const float* rates = tokens.lr[i] + visit.template offset<const float>(walk);
        ptx::copy_word_async(&stage.rates[i][token], rates + (real ? token : 0), real);
      } else {
        stage.rates[i][token] = 1;
      }
    }
    __syncwarp();
  };
  auto visit = Visit<Backward>::start(walk);
  fetch(visit, stages[0]);
  for (int current = 0; visit.exists(walk); current ^= Stages - 1) {
    ptx::wait_for_copies();
    publish_stores();
    __syncthreads();
    if constexpr (Stages == 2) fetch(visit.next(walk), stages[current ^ 1]);
    f(visit, stages[current], [&] {
      if constexpr (Stages == 1) fetch(visit.next(walk), stages[0]);
    });
    visit = visit.next(walk);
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
  const int lane = lane_index();
  int first = 0;
#pragma unroll
  for (int round = 0; round < 3; ++round) {
    const int distance = 16 >> round, count = Cols / 8 >> round;
    const bool upper = (lane & distance) != 0;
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

/// Reads entry `index` of three batches of matrices through `tiles`, which are free again on return. An absent one is
/// zero.
__device__ __forceinline__ void read_matrices(Square (&to)[3], const BFloat16* const (&from)[3], Widths widths,
                                              Index index, SquareTile (&tiles)[3]) {
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (from[i]) tiles[i].load_async<group_threads>(widths.matrix(i, from[i], index));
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

/// The reverse of that, for the block's own entry. The tiles may still be in use on entry.
__device__ __forceinline__ void write_matrices(BFloat16* const (&to)[3], const Square (&from)[3], Widths widths,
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
    if (to[i]) store<group_threads>(widths.matrix(i, to[i], blockIdx.x), tiles[i]);
  }
}

}  // namespace pb::cuda::PB_PATH::fast_weights
