// One pass each way, in strips of the matrix [B T, D]. A thread slides a window of tokens through its registers, so
// only the few tokens at the ends of a run are read twice. It cuts its run where sequences end, and inside a piece no
// token needs a test of where it belongs. A head that is normalised lies within a warp, so its sums are shuffles.
#include <pullback/backends/attention_mask.h>
#include <pullback/backends/cuda/kda/causal_conv1d.h>
#include <pullback/backends/cuda/kit/offsets.h>
#include <pullback/ops/causal_conv1d.h>
#include <pullback/backends/cuda/kit/logistic.cuh>
#include <pullback/backends/cuda/kit/staging.cuh>
#include <pullback/backends/cuda/kit/strips.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda {
namespace {

/// Filters of this length, with SiLU and no bias, have kernels of their own. All others slide the longest window, and
/// ask as they run.
constexpr int usual_taps = 4, max_taps = ops::CausalConv1d::max_taps;
/// The pack of the kernels that normalise.
constexpr int head_pack = 4;

/// Blocks on a multiprocessor, as the registers of the windows allow.
constexpr int forward_blocks(int window) { return window == usual_taps ? 3 : 2; }
constexpr int backward_blocks(int window) { return window == usual_taps ? 2 : 1; }

/// The tokens in one turn of a thread's loop. In a turn as long as the window, sliding it only renames registers.
constexpr int forward_batch = 4;
template <class T>
constexpr int backward_batch = 8 / sizeof(T);

template <class T>
struct Problem {
  Strips strips;
  Index tokens;
  int cols, x_cols;  // in a row of y, and of x
  const T *x, *weight, *bias;
  const int* offsets;
  Index offset_count;
  int taps;
  bool silu;
  float eps;
};

/// The sum of a b over this thread's head. The whole warp must call.
template <int Head, class A, class B>
__device__ float dot(const A& a, const B& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < head_pack; ++i) sum = fmaf(a[i], b[i], sum);
  return warp_reduce<Sum, Head / head_pack>(sum);
}

/// A thread's channels in the rows of a matrix, from a row that moves. Addresses worked out from the matrix's start
/// take several times the instructions.
template <class T, int N>
struct Cursor {
  __device__ Cursor(T* matrix, int cols, const Strips& strips, Index row)
      : here(matrix + row * cols + strips.pack() * N), cols(cols) {}
  __device__ void advance() { here += cols; }

  T* here;
  unsigned cols;
};

/// `count` tokens of one sequence, from `row` on. Within a window's reach, the sequence has `before` more tokens ahead
/// of them, and `after` more behind.
struct Piece {
  Index row;
  int before, count, after;
};

/// Calls `f` on each piece of this thread's run, and fills the padding in `out` with zeros.
template <int Taps, int N, int Head, class T, class F>
__device__ void for_each_piece(const Problem<T>& p, T* out, int out_cols, F f) {
  // Heads fill their warps. Once ptxas can see that the lanes never part, it overlaps the shuffles of several tokens.
  const auto of_warp = [](Index value) { return Head > 0 ? __shfl_sync(~0U, value, 0) : value; };
  const Index column = p.strips.pack() * N, end = of_warp(p.strips.end_row());
  const auto reach = [](Index tokens) { return static_cast<int>(std::min<Index>(tokens, Taps - 1)); };
  Index row = of_warp(p.strips.first_row());
  while (row < end) {
    Index opening = row / p.tokens * p.tokens, closing = opening + p.tokens;
    if (p.offsets) {
      const TokenRange sequence =
          sequence_of(static_cast<int>(row), p.offsets, p.offset_count, static_cast<int>(p.tokens));
      if (!sequence.contains(static_cast<int>(row))) break;
      opening = sequence.begin;
      closing = sequence.end;
    }
    const int count = static_cast<int>(std::min(closing, end) - row);
    f(Piece{row, reach(row - opening), count, reach(closing - row - count)});
    row += count;
  }
#pragma unroll 1
  for (; out && row < end; ++row) Pack<T, N>{}.store(out + row * out_cols + column);
}

/// Calls `f(t, a pack of each source)` for tokens from `first`, where the cursors stand, in whole batches until `end`
/// is reached. Those from `known` on are zeros. The windows leave too few registers to hide the latency of memory, so
/// the next batches wait in 32 KB of shared memory.
template <int Batch, class T, int N, int Count, class F>
__device__ void for_each_token(Cursor<const T, N> (&sources)[Count], int first, int known, int end, F f) {
  constexpr int stages = 32 / (Batch * Count * sizeof(T)), ahead = stages * Batch;
  __shared__ Staging<T, N, ahead * Count, Strips::threads> staged;
  const auto fetch = [&](int place, bool valid) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      staged.fetch(place * Count + i, sources[i].here, valid);
      sources[i].advance();
    }
  };
#pragma unroll 1
  for (int place = 0; place < ahead; ++place) {
    fetch(place, first + place < known);
    if (place % Batch == Batch - 1) ptx::commit_copies();
  }
#pragma unroll 1
  for (int place = 0; first < end; first += Batch, place = (place + Batch) & (ahead - 1)) {
    ptx::wait_for_groups<stages - 1>();
#pragma unroll
    for (int r = 0; r < Batch; ++r) {
      Pack<T, N> packs[Count];
#pragma unroll
      for (int i = 0; i < Count; ++i) packs[i] = staged[(place + r) * Count + i];
      fetch(place + r, ahead + r < known - first);
      f(first + r, packs);
    }
    ptx::commit_copies();
  }
  ptx::wait_for_copies();  // or the last zeros could land on the next call's tokens
}

/// The last tokens of N channels: `back[j]` came j tokens before the newest.
template <int Taps, int N>
struct Window {
  template <class Values>
  __device__ void push(const Values& newest) {
#pragma unroll
    for (int j = Taps - 1; j >= 0; --j) {
#pragma unroll
      for (int i = 0; i < N; ++i) back[j][i] = j > 0 ? back[j - 1][i] : static_cast<float>(newest[i]);
    }
  }

  float back[Taps][N] = {};
};

/// The weights, laid out as a window. Taps that do not exist are skipped, since 0 times infinity is not 0.
template <int Taps, int N>
struct Filter {
  template <class T>
  __device__ explicit Filter(const Problem<T>& p)
      : taps(Taps == usual_taps ? Taps : p.taps), silu(Taps == usual_taps || p.silu) {
    const Index channel = p.strips.pack() * N;
    if (Taps != usual_taps && p.bias) bias = make_pack<float, N>([&](int i) { return p.bias[channel + i]; });
#pragma unroll
    for (int j = 0; j < Taps; ++j) {
      const T* tap = p.weight + channel * taps + std::max(taps - 1 - j, 0);
      back[j] = make_pack<float, N>([&](int i) { return tap[i * taps]; });
    }
  }

  /// Of the newest token, before the activation.
  __device__ Pack<float, N> operator()(const Window<Taps, N>& x) const {
    Pack<float, N> z;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      z[i] = bias[i];
#pragma unroll
      for (int j = 0; j < Taps; ++j) z[i] = j < taps ? fmaf(back[j][i], x.back[j][i], z[i]) : z[i];
    }
    return z;
  }

  /// The gradient of the oldest token.
  __device__ float transposed(const Window<Taps, N>& dz, int i) const {
    float dx = 0;
#pragma unroll
    for (int j = 0; j < Taps; ++j) {
      dx = j < taps ? fmaf(back[j][i], dz.back[Taps - 1 - j][i], dx) : dx;
    }
    return dx;
  }

  int taps;
  bool silu;
  Pack<float, N> back[Taps], bias{};
};

template <class T, int N, int Taps, int Head>
__global__ void __launch_bounds__(Strips::threads, forward_blocks(Taps)) conv_forward(Problem<T> p, T* results) {
  const Filter<Taps, N> filter(p);
  for_each_piece<Taps, N, Head>(p, results, p.cols, [&](const Piece& piece) {
    const Index row = piece.row - piece.before;
    Cursor<const T, N> inputs[]{{p.x, p.x_cols, p.strips, row}};
    Cursor<T, N> outputs(results, p.cols, p.strips, row);
    Window<Taps, N> window;
    for_each_token<forward_batch>(inputs, -piece.before, piece.count, piece.count, [&](int t, const auto& x) {
      window.push(x[0]);
      const auto z = filter(window);
      const auto y = make_pack<float, N>([&](int i) { return filter.silu ? z[i] * fast_sigmoid(z[i]) : z[i]; });
      float scale = 1;
      if constexpr (Head > 0) scale = rsqrtf(dot<Head>(y, y) + p.eps);
      const auto result = make_pack<T, N>([&](int i) { return scale * y[i]; });
      if (t >= 0 && t < piece.count) result.store(outputs.here);
      outputs.advance();
    });
  });
}

/// A token's gradient needs dz of the tokens after it, so the stores trail the loads by the length of the window.
template <class T, int N, int Taps, int Head>
__global__ void __launch_bounds__(Strips::threads, backward_blocks(Taps))
    conv_backward(Problem<T> p, const T* cotangents, T* dx, float* dweights, float* dbiases) {
  const Filter<Taps, N> filter(p);
  float dweight[Taps][N] = {}, dbias[N] = {};
  for_each_piece<Taps, N, Head>(p, dx, p.x_cols, [&](const Piece& piece) {
    const Index row = piece.row - piece.before;
    Cursor<const T, N> inputs[]{{p.x, p.x_cols, p.strips, row}, {cotangents, p.cols, p.strips, row}};
    Cursor<T, N> outputs(dx, p.x_cols, p.strips, row - (Taps - 1));
    const int known = piece.count + piece.after, end = piece.count + Taps - 1;
    Window<Taps, N> xs, dzs;
    for_each_token<backward_batch<T>>(inputs, -piece.before, known, end, [&](int t, const auto& packs) {
      const Pack<T, N> x = packs[0], dy = packs[1];
      const int oldest = t - (Taps - 1);
      xs.push(x);
      const auto z = filter(xs);
      Pack<float, N> y, slope;
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const Silu silu(z[i]);
        y[i] = silu.value, slope[i] = filter.silu ? silu.slope : 1;
      }
      float scale = 1, along = 0;
      if constexpr (Head > 0) {
        const float squares = dot<Head>(y, y), overlap = dot<Head>(y, dy);
        scale = rsqrtf(squares + p.eps), along = overlap * scale * scale;
      }
      dzs.push(make_pack<float, N>([&](int i) {
        const float seed = Head > 0 ? scale * fmaf(-along, y[i], dy[i]) : static_cast<float>(dy[i]);
        return t < known ? slope[i] * seed : 0;
      }));
      if (t >= 0 && t < piece.count) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
          dbias[i] += dzs.back[0][i];
#pragma unroll
          for (int j = 0; j < Taps; ++j) dweight[j][i] = fmaf(dzs.back[0][i], xs.back[j][i], dweight[j][i]);
        }
      }
      const auto result = make_pack<T, N>([&](int i) { return filter.transposed(dzs, i); });
      if (dx && oldest >= 0 && oldest < piece.count) result.store(outputs.here);
      outputs.advance();
    });
  });
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (Taps != usual_taps) p.strips.store_sum(dbias[i], dbiases, i, N);
#pragma unroll
    for (int j = 0; j < Taps; ++j) {
      if (j < p.taps) p.strips.store_sum(dweight[j][i], dweights, (i + 1) * p.taps - 1 - j, N * p.taps);
    }
  }
}

template <class T>
T* from_channel(T* matrix, const Convolution& c) {
  return matrix ? matrix + c.first_channel : nullptr;
}

/// Calls `f.operator()<T, N, Taps, Head>(problem)`, where the window of `Taps` is at least as long as the filter, and
/// `Head` is the `head_size`.
template <class F>
void with_problem(const Convolution& c, int (*blocks)(int), const F& f) {
  const auto taps = static_cast<int>(c.weight.cols());
  const int window = c.silu && taps == usual_taps && !c.bias.defined() ? usual_taps : max_taps;
  const Index cols = c.weight.size(0);
  with_strip_pack(c.x.dtype(), cols | c.x.cols() | c.first_channel, [&]<class T, int N>() {
    const Problem<T> p{Strips(c.x.rows(), cols / N, blocks(window)),
                       c.x.size(1),
                       static_cast<int>(cols),
                       static_cast<int>(c.x.cols()),
                       from_channel(c.x.data<T>(), c),
                       c.weight.data<T>(),
                       c.bias.data<T>(),
                       c.cu_seqlens.data<int>(),
                       c.cu_seqlens.defined() ? c.cu_seqlens.numel() : 0,
                       taps,
                       c.silu,
                       c.eps};
    if constexpr (N == head_pack) {
      if (c.head_size == 64) return f.template operator()<T, N, usual_taps, 64>(p);
      if (c.head_size == 128) return f.template operator()<T, N, usual_taps, 128>(p);
    }
    window == usual_taps ? f.template operator()<T, N, usual_taps, 0>(p) : f.template operator()<T, N, max_taps, 0>(p);
  });
}

}  // namespace

bool Convolution::can_normalize() const {
  const bool fills_warps = (x.cols() | first_channel) % head_pack == 0 && weight.size(0) % (32 * head_pack) == 0;
  return weight.cols() == usual_taps && (head_size == 64 || head_size == 128) && fills_warps;
}

void Convolution::forward(Stream stream, const Buffer& y) const {
  with_problem(*this, forward_blocks, [&]<class T, int N, int Taps, int Head>(const Problem<T>& p) {
    launch(conv_forward<T, N, Taps, Head>, p.strips.grid(), stream, p, y.data<T>());
  });
}

void Convolution::backward(Stream stream, const Tensor& dy, const Buffer& dx, const Buffer& dweight,
                           const Buffer& dbias) const {
  with_problem(*this, backward_blocks, [&]<class T, int N, int Taps, int Head>(const Problem<T>& p) {
    const PartialSums dweights = p.strips.partials_for(dweight), dbiases = p.strips.partials_for(dbias);
    launch(conv_backward<T, N, Taps, Head>, p.strips.grid(), stream, p, dy.data<T>(), from_channel(dx.data<T>(), *this),
           dweights.data(), dbiases.data());
    dweights.add_up(stream);
    dbiases.add_up(stream);
  });
}

}  // namespace pb::cuda

namespace pb::ops {

void CausalConv1d::cuda(Stream stream) {
  cuda::check_offsets(stream, *this, x.size(1));
  cuda::Convolution{x, weight, bias, cu_seqlens, activation == ConvActivation::silu}.forward(stream, y);
}

void CausalConv1d::cuda_vjp(Stream stream) {
  const cuda::Convolution convolution{x, weight, bias, cu_seqlens, activation == ConvActivation::silu};
  convolution.backward(stream, y.grad, x.grad, weight.grad, bias.grad);
}

}  // namespace pb::ops
