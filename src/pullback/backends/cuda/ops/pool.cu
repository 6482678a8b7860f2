// A thread takes one window in the forward pass, and one pixel in the VJP.
#include <pullback/ops/pool.h>

#include <pullback/backends/cuda/ops/windows.cuh>

namespace pb::ops {
namespace {

template <class T>
__global__ void pool_windows(const T* x, T* y, Index* index, Index count, Windows w, bool given,
                             cuda::Fault bad_index) {
  const Index at = cuda::thread_index();
  if (at >= count) return;
  const Index row = at % w.count() / w.across.windows, column = at % w.across.windows;
  x += at / w.count() * w.pixels();
  if (!given) index[at] = MaxPool2d::choose(x, w, row, column);
  const Index pixel = w.pixel(row, column, index[at]);
  if (pixel < 0) bad_index.report(index[at], w.taps());
  y[at] = pixel < 0 ? T(0.0F) : x[pixel];
}

template <class T>
__global__ void unpool_pixels(const T* dy, const Index* index, T* dx, Index count, Windows w) {
  const Index at = cuda::thread_index();
  if (at >= count) return;
  const Index first = at / w.pixels() * w.count();
  dx[at] = T(cuda::sum_over_readers(w, at % w.pixels(), [&](Index window, Index tap) {
    return index[first + window] == tap ? static_cast<float>(dy[first + window]) : 0.0F;
  }));
}

}  // namespace

void MaxPool2d::cuda(Stream stream) {
  cuda::with_float(x.dtype(), [&]<class T>() {
    cuda::launch(pool_windows<T>, cuda::per_item(y.numel()), stream, x.data<T>(), y.data<T>(), index.data<Index>(),
                 y.numel(), windows(), index.given(),
                 cuda::fault("max_pool2d: index holds {0}, which is padding or outside [0, {1})"));
  });
}

void MaxPool2d::cuda_vjp(Stream stream) {
  cuda::with_float(x.dtype(), [&]<class T>() {
    cuda::launch(unpool_pixels<T>, cuda::per_item(x.numel()), stream, y.grad.data<T>(), index.data<Index>(),
                 x.grad.data<T>(), x.numel(), windows());
  });
}

}  // namespace pb::ops
