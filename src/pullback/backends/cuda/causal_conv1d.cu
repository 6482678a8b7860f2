// One pass each way, in strips of the matrix [B T, D]. A thread slides a window of tokens through its registers, so
// only the few tokens at the ends of a run are read twice. It cuts its run where sequences end, and inside a piece no
// token needs a test of where it belongs.
#include <pullback/backends/attention_mask.h>
#include <pullback/backends/cuda/offsets.h>
#include <pullback/ops/causal_conv1d.h>
#include <pullback/backends/cuda/logistic.cuh>
#include <pullback/backends/cuda/prefetch.cuh>
#include <pullback/backends/cuda/strips.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

/// Filters of this length, with SiLU and no bias, have kernels of their own. All others slide the longest window, and
/// ask as they run.
constexpr int usual_taps = 4;

/// Blocks on a multiprocessor, as the registers of the windows allow.
constexpr int forward_blocks(int window) { return window == usual_taps ? 3 : 2; }
constexpr int backward_blocks(int window) { return window == usual_taps ? 2 : 1; }

/// The tokens that a thread loads before it computes. A branch ahead of each token keeps ptxas from putting loads off.
template <class T, int Taps>
constexpr int forward_batch = (Taps == usual_taps ? 16 : 8) / sizeof(T);
template <class T>
constexpr int backward_batch = 8 / sizeof(T);
/// Backward has too few registers to hide the latency of memory, so it prefetches this many tokens ahead.
constexpr int lookahead = 8;

template <class T>
struct Problem {
  Strips strips;
  Index tokens;
  int cols;
  const T *x, *weight, *bias;
  const int* offsets;
  Index offset_count;
  int taps;
  bool silu;

  /// The elements in `rows` rows, by a single instruction.
  __device__ Index span(int rows) const { return Index{rows} * cols; }
};

/// `count` tokens of one sequence, from the element `start` on. Within a window's reach, the sequence has `before` more
/// tokens ahead of them, and `after` more behind.
struct Piece {
  Index start;
  int before, count, after;
};

/// Calls `f` on each piece of this thread's run, and fills the padding in `out` with zeros.
template <int Taps, int N, class T, class F>
__device__ void for_each_piece(const Problem<T>& p, T* out, F f) {
  const Index column = p.strips.pack() * N, end = p.strips.end_row();
  const auto reach = [](Index tokens) { return static_cast<int>(std::min<Index>(tokens, Taps - 1)); };
  Index row = p.strips.first_row();
  while (row < end) {
    Index opening = row / p.tokens * p.tokens, closing = opening + p.tokens;
    if (p.offsets) {
      const TokenRange sequence =
          sequence_of(static_cast<int>(row), p.offsets, p.offset_count, static_cast<int>(p.tokens));
      if (!sequence.contains(static_cast<int>(row))) break;
      opening = sequence.begin;
      closing = sequence.end;
    }
    const Index stop = std::min(closing, end);
    f(Piece{row * p.cols + column, reach(row - opening), static_cast<int>(stop - row), reach(closing - stop)});
    row = stop;
  }
#pragma unroll 1
  for (; out && row < end; ++row) Pack<T, N>{}.store(out + row * p.cols + column);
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

template <class T, int N, int Taps>
__global__ void __launch_bounds__(Strips::threads, forward_blocks(Taps)) conv_forward(Problem<T> p, T* y) {
  const Filter<Taps, N> filter(p);
  for_each_piece<Taps, N>(p, y, [&](const Piece& piece) {
    Window<Taps, N> window;
    for (int first = -piece.before; first < piece.count; first += forward_batch<T, Taps>) {
      Pack<T, N> x[forward_batch<T, Taps>];
#pragma unroll
      for (int r = 0; r < forward_batch<T, Taps>; ++r)
        x[r] = Pack<T, N>::load(p.x + piece.start + p.span(std::min(first + r, piece.count - 1)));
#pragma unroll
      for (int r = 0; r < forward_batch<T, Taps>; ++r) {
        const int t = first + r;
        if (t >= piece.count) break;
        window.push(x[r]);
        const auto z = filter(window);
        const auto result = make_pack<T, N>([&](int i) { return filter.silu ? z[i] * fast_sigmoid(z[i]) : z[i]; });
        if (t >= 0) result.store(y + piece.start + p.span(t));
      }
    }
  });
}

/// A token's gradient needs dz of the tokens after it, so the stores trail the loads by the length of the window.
template <class T, int N, int Taps>
__global__ void __launch_bounds__(Strips::threads, backward_blocks(Taps))
    conv_backward(Problem<T> p, const T* cotangents, T* dx, float* dweights, float* dbiases) {
  const Filter<Taps, N> filter(p);
  float dweight[Taps][N] = {}, dbias[N] = {};
  for_each_piece<Taps, N>(p, dx, [&](const Piece& piece) {
    const int known = piece.count + piece.after;
    Window<Taps, N> xs, dzs;
    for (int first = -piece.before; first < piece.count + Taps - 1; first += backward_batch<T>) {
      Pack<T, N> x[backward_batch<T>], dy[backward_batch<T>];
#pragma unroll
      for (int r = 0; r < backward_batch<T>; ++r) {
        const Index at = piece.start + p.span(std::min(first + r, known - 1));
        x[r] = Pack<T, N>::load(p.x + at);
        dy[r] = Pack<T, N>::load(cotangents + at);
        if (first + r + lookahead >= known) continue;
        prefetch(p.x + at + p.span(lookahead));
        prefetch(cotangents + at + p.span(lookahead));
      }
#pragma unroll
      for (int r = 0; r < backward_batch<T>; ++r) {
        const int t = first + r, oldest = t - (Taps - 1);
        if (oldest >= piece.count) break;
        xs.push(x[r]);
        const auto z = filter(xs);
        dzs.push(make_pack<float, N>([&](int i) {
          const float open = fast_sigmoid(z[i]);
          const float slope = filter.silu ? open * fmaf(z[i], 1 - open, 1) : 1;
          return t < known ? slope * dy[r][i] : 0;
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
        if (dx && oldest >= 0) result.store(dx + piece.start + p.span(oldest));
      }
    }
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

/// Calls `f.operator()<T, N, Taps>(problem)`, where the window of `Taps` is at least as long as the filter.
template <class F>
void with_problem(const CausalConv1d& op, int (*blocks)(int), const F& f) {
  const auto taps = static_cast<int>(op.weight.cols());
  const bool silu = op.activation == ConvActivation::silu;
  const int window = silu && taps == usual_taps && !op.bias.defined() ? usual_taps : CausalConv1d::max_taps;
  with_strip_pack(op.x.dtype(), op.x.cols(), [&]<class T, int N>() {
    const Problem<T> p{Strips(op.x.rows(), op.x.cols() / N, blocks(window)),
                       op.x.size(1),
                       static_cast<int>(op.x.cols()),
                       op.x.data<T>(),
                       op.weight.data<T>(),
                       op.bias.data<T>(),
                       op.cu_seqlens.data<int>(),
                       op.cu_seqlens.defined() ? op.cu_seqlens.numel() : 0,
                       taps,
                       silu};
    window == usual_taps ? f.template operator()<T, N, usual_taps>(p)
                         : f.template operator()<T, N, CausalConv1d::max_taps>(p);
  });
}

}  // namespace

void CausalConv1d::cuda(Stream stream) {
  check_offsets(stream, *this, x.size(1));
  with_problem(*this, forward_blocks, [&]<class T, int N, int Taps>(const Problem<T>& p) {
    launch(conv_forward<T, N, Taps>, p.strips.grid(), stream, p, y.data<T>());
  });
}

void CausalConv1d::cuda_vjp(Stream stream) {
  with_problem(*this, backward_blocks, [&]<class T, int N, int Taps>(const Problem<T>& p) {
    const Buffer dweights = p.strips.partials_for(weight.grad), dbiases = p.strips.partials_for(bias.grad);
    launch(conv_backward<T, N, Taps>, p.strips.grid(), stream, p, y.grad.data<T>(), x.grad.data<T>(),
           dweights.data<float>(), dbiases.data<float>());
    Strips::add_up(stream, weight.grad, dweights);
    Strips::add_up(stream, bias.grad, dbiases);
  });
}

}  // namespace pb::ops
