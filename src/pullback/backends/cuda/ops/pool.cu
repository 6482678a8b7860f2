// A thread takes a pack of channels: of one window in the forward pass, and of one pixel in the VJP. The kernels see
// images as [N, H, W, C]. A channels-last tensor is that as it lies, and a dense one is N C images of one channel.
#include <pullback/backends/channels_last.h>
#include <pullback/ops/pool.h>

#include <pullback/backends/cuda/kit/team.cuh>

namespace pb::ops {
namespace {

using namespace cuda;

/// The windows of `images` images, whose pixels are `packs` packs each.
struct Pooling {
  Windows w;
  Index images, packs;
};

/// This thread's place in images of `height` x `width`.
struct Place {
  __device__ Place(const Pooling& p, Index height, Index width) {
    const Index cell = thread_index() / p.packs, line = cell / width;
    image = line / height, row = line - image * height, column = cell - line * width;
    pack = thread_index() - cell * p.packs;
  }

  Index image, row, column, pack;
};

/// Calls `f(tap, pack of x)` for the pixels of a window, in the order of the taps.
template <class F>
__device__ void for_pixels(const Pooling& p, const Place& at, const F& f) {
  const Sweep &down = p.w.down, &across = p.w.across;
  const Index top = down.position(at.row, 0), left = across.position(at.column, 0);
  const Index bottom = std::min(top + down.taps, down.size), right = std::min(left + across.taps, across.size);
  for (Index y = std::max<Index>(top, 0); y < bottom; ++y) {
    for (Index x = std::max<Index>(left, 0); x < right; ++x)
      f((y - top) * across.taps + x - left, ((at.image * down.size + y) * across.size + x) * p.packs + at.pack);
  }
}

/// Calls `f(tap, pack of y)` for the windows that hold a pixel, in the order of the taps.
template <class F>
__device__ void for_readers(const Pooling& p, const Place& at, const F& f) {
  const Sweep &down = p.w.down, &across = p.w.across;
  const Index last_row = std::min((at.row + down.padding) / down.stride, down.windows - 1);
  const Index last_column = std::min((at.column + across.padding) / across.stride, across.windows - 1);
  for (Index row = last_row; row >= 0 && at.row < down.position(row, down.taps); --row) {
    for (Index column = last_column; column >= 0 && at.column < across.position(column, across.taps); --column) {
      f((at.row - down.position(row, 0)) * across.taps + at.column - across.position(column, 0),
        ((at.image * down.windows + row) * across.windows + column) * p.packs + at.pack);
    }
  }
}

template <class T, int N>
__global__ void choose_greatest(Pooling p, const T* x, T* y, Index* index) {
  const Place at(p, p.w.down.windows, p.w.across.windows);
  if (at.image >= p.images) return;
  float greatest[N] = {};
  Pack<Index, N> best{};
  bool first = true;
  for_pixels(p, at, [&](Index tap, Index pack) {
    const auto values = Pack<T, N>::load(x + pack * N);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float value = convert<float>(values[i]);
      if (first || (greatest[i] == greatest[i] && !(value <= greatest[i]))) greatest[i] = value, best[i] = tap;
    }
    first = false;
  });
  make_pack<T, N>([&](int i) { return greatest[i]; }).store(y + thread_index() * N);
  best.store(index + thread_index() * N);
}

/// For dense images.
template <class T>
__global__ void copy_chosen_pixels(Pooling p, const T* x, T* y, const Index* index, Fault bad_index) {
  const Place at(p, p.w.down.windows, p.w.across.windows);
  if (at.image >= p.images) return;
  const Index tap = index[thread_index()], pixel = p.w.pixel(at.row, at.column, tap);
  if (pixel < 0) bad_index.report(tap, p.w.taps());
  y[thread_index()] = pixel < 0 ? T(0.0F) : x[at.image * p.w.pixels() + pixel];
}

template <class T, int N>
__global__ void average_windows(Pooling p, const T* x, T* y) {
  const Place at(p, p.w.down.windows, p.w.across.windows);
  if (at.image >= p.images) return;
  float total[N] = {};
  for_pixels(p, at, [&](Index /*tap*/, Index pack) {
    const auto values = Pack<T, N>::load(x + pack * N);
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] += convert<float>(values[i]);
  });
  const float share = 1 / static_cast<float>(p.w.taps());
  make_pack<T, N>([&](int i) { return total[i] * share; }).store(y + thread_index() * N);
}

/// The VJP of the maximum if there is an `index`, and otherwise of the mean.
template <class T, int N>
__global__ void unpool_pixels(Pooling p, const T* dy, const Index* index, T* dx) {
  const Place at(p, p.w.down.size, p.w.across.size);
  if (at.image >= p.images) return;
  float total[N] = {};
  for_readers(p, at, [&](Index tap, Index pack) {
    const auto g = Pack<T, N>::load(dy + pack * N);
    const auto chosen = index ? Pack<Index, N>::load(index + pack * N) : Pack<Index, N>{};
#pragma unroll
    for (int i = 0; i < N; ++i) total[i] += !index || chosen[i] == tap ? convert<float>(g[i]) : 0;
  });
  const float share = index ? 1 : 1 / static_cast<float>(p.w.taps());
  make_pack<T, N>([&](int i) { return total[i] * share; }).store(dx + thread_index() * N);
}

/// A pass of a pooling op, whose tensors all take the layout of `like` if that is channels-last, and else are dense.
class PoolingPass {
 public:
  PoolingPass(const Windows& windows, const Tensor& like)
      : windows_(windows), like_(like), channels_last_(like.numel() > 0 && detail::is_channels_last(like)) {}

  Tensor source(const Tensor& tensor) const { return channels_last_ ? detail::channels_last(tensor) : tensor.dense(); }
  Tensor result(const Tensor& blank) const { return channels_last_ ? detail::laid_channels_last(blank) : blank; }

  /// Calls `f.operator()<T, N>(pooling)`.
  template <class F>
  void run(DType dtype, const F& f) const {
    const Index channels = channels_last_ ? like_.size(1) : 1, images = like_.size(0) * like_.size(1) / channels;
    with_row_packs(dtype, channels,
                   [&]<class T, int N>() { f.template operator()<T, N>(Pooling{windows_, images, channels / N}); });
  }

  void unpool(Stream stream, Buffer& dx, const Tensor& cotangent, const Tensor& index) const {
    const Tensor dy = source(cotangent), taps = index.defined() ? source(index) : index;
    dx = result(dx);
    run(dx.dtype(), [&]<class T, int N>(const Pooling& p) {
      launch(unpool_pixels<T, N>, per_item(dx.numel() / N), stream, p, dy.data<T>(), taps.data<Index>(), dx.data<T>());
    });
  }

 private:
  Windows windows_;
  Tensor like_;
  bool channels_last_;
};

}  // namespace

void MaxPool2d::cuda(Stream stream) {
  if (index.given()) {
    const Tensor images = x.dense();
    return with_float(x.dtype(), [&]<class T>() {
      launch(copy_chosen_pixels<T>, per_item(y.numel()), stream, Pooling{windows(), x.size(0) * x.size(1), 1},
             images.data<T>(), y.data<T>(), index.data<Index>(),
             fault("max_pool2d: index holds {0}, which is padding or outside [0, {1})"));
    });
  }
  const PoolingPass pass(windows(), x);
  const Tensor images = pass.source(x);
  y = pass.result(y);
  index = pass.result(index);
  pass.run(x.dtype(), [&]<class T, int N>(const Pooling& p) {
    launch(choose_greatest<T, N>, per_item(y.numel() / N), stream, p, images.data<T>(), y.data<T>(),
           index.data<Index>());
  });
}

void MaxPool2d::cuda_vjp(Stream stream) { PoolingPass(windows(), index).unpool(stream, x.grad, y.grad, index); }

void AvgPool2d::cuda(Stream stream) {
  const PoolingPass pass(windows(), x);
  const Tensor images = pass.source(x);
  y = pass.result(y);
  pass.run(x.dtype(), [&]<class T, int N>(const Pooling& p) {
    launch(average_windows<T, N>, per_item(y.numel() / N), stream, p, images.data<T>(), y.data<T>());
  });
}

void AvgPool2d::cuda_vjp(Stream stream) { PoolingPass(windows(), y.grad).unpool(stream, x.grad, y.grad, {}); }

}  // namespace pb::ops
