#include <pullback/ops/softmax.h>
#include <pullback/backends/cuda/kit/two_pass.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

template <class T, int N>
__global__ void __launch_bounds__(two_pass_threads, 2)
    softmax_forward(TwoPass<Pack<T, N>> passes, Index cols, bool logarithm, const T* x, T* y) {
  const Index start = passes.row() * cols;
  const auto load = [&](Index pack) { return Pack<T, N>::load(x + start + pack * N); };
  const Normalizer n = Normalizer::of(passes, load);
  const float log_total = logf(n.total), share = 1 / n.total;
  passes.second(load, [&](Index pack, const Pack<T, N>& z) {
    make_pack<T, N>([&](int i) {
      return logarithm ? (z[i] - n.top) - log_total : fast_exp(z[i] - n.top) * share;
    }).store(y + start + pack * N);
  });
}

template <class T, int N>
struct WithCotangent {
  Pack<T, N> y, g;
};

/// With probabilities p: dx = p (g - sum(g p)), or for the logarithm, g - p sum(g). Rounded p no longer sum to 1, which
/// would swamp the gradient of a confident row, so both sums are divided by that of p.
template <class T, int N>
__global__ void __launch_bounds__(two_pass_threads, 2)
    softmax_backward(TwoPass<WithCotangent<T, N>> passes, Index cols, bool logarithm, const T* y, const T* dy, T* dx) {
  using Item = WithCotangent<T, N>;
  const Index start = passes.row() * cols;
  const auto load = [&](Index pack) {
    return Item{Pack<T, N>::load(y + start + pack * N), Pack<T, N>::load(dy + start + pack * N)};
  };
  const auto probability = [&](float result) { return logarithm ? fast_exp(result) : result; };
  Sums<2> sums{};
  passes.first(load, [&](const Item& item) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float p = probability(item.y[i]);
      sums.of[0] += item.g[i] * (logarithm ? 1 : p);
      sums.of[1] += p;
    }
  });
  sums = sums.over(passes.team);
  const float common = sums.of[0] / sums.of[1];
  passes.second(load, [&](Index pack, const Item& item) {
    make_pack<T, N>([&](int i) {
      const float p = probability(item.y[i]), g = item.g[i];
      return logarithm ? g - p * common : p * (g - common);
    }).store(dx + start + pack * N);
  });
}

void normalize(Stream stream, const Tensor& x, const Buffer& y, bool logarithm) {
  if (y.numel() == 0) return;
  with_row_packs(y.dtype(), y.cols(), [&]<class T, int N>() {
    const TwoPass<Pack<T, N>> passes(y.rows(), y.cols() / N);
    launch(softmax_forward<T, N>, passes.grid(), stream, passes, y.cols(), logarithm, x.data<T>(), y.data<T>());
  });
}

void pull_back(Stream stream, const Buffer& dx, const Field& y, bool logarithm) {
  if (y.numel() == 0) return;
  with_row_packs(y.dtype(), y.cols(), [&]<class T, int N>() {
    const TwoPass<WithCotangent<T, N>> passes(y.rows(), y.cols() / N);
    launch(softmax_backward<T, N>, passes.grid(), stream, passes, y.cols(), logarithm, y.data<T>(), y.grad.data<T>(),
           dx.data<T>());
  });
}

}  // namespace

void Softmax::cuda(Stream stream) { normalize(stream, x, y, false); }

void Softmax::cuda_vjp(Stream stream) { pull_back(stream, x.grad, y, false); }

void LogSoftmax::cuda(Stream stream) { normalize(stream, x, y, true); }

void LogSoftmax::cuda_vjp(Stream stream) { pull_back(stream, x.grad, y, true); }

}  // namespace pb::ops
