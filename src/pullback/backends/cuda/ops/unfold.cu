#include <pullback/ops/unfold.h>

#include <pullback/backends/cuda/launch.cuh>

namespace pb::ops {
namespace {

/// A thread copies one window of one plane, so that neighbouring threads write neighbouring elements.
template <class T>
__global__ void unfold_windows(const T* x, T* columns, Windows w, Index batch, Index channels) {
  const Index window = cuda::thread_index() % w.count(), plane = cuda::thread_index() / w.count();
  if (plane >= batch * channels) return;
  const Index row = window / w.across.windows, column = window % w.across.windows;
  Index at = (plane % channels * w.taps() * batch + plane / channels) * w.count() + window;
  for (Index i = 0; i < w.down.taps; ++i) {
    for (Index j = 0; j < w.across.taps; ++j, at += batch * w.count()) {
      const Index pixel = w.pixel(row, column, i, j);
      columns[at] = pixel < 0 ? T(0.0F) : x[plane * w.pixels() + pixel];
    }
  }
}

/// The sum of `term(window, tap)` over the taps that cover `pixel`, in the order of the taps. Gathering them
/// needs no atomics.
template <class Term>
__device__ float sum_over_readers(const Windows& w, Index pixel, const Term& term) {
  const Index y = pixel / w.across.size, x = pixel % w.across.size;
  float total = 0;
  for (Index i = 0; i < w.down.taps; ++i) {
    const Index row = w.down.reader(y, i);
    if (row < 0) continue;
    for (Index j = 0; j < w.across.taps; ++j) {
      const Index column = w.across.reader(x, j);
      if (column >= 0) total += term(row * w.across.windows + column, i * w.across.taps + j);
    }
  }
  return total;
}

template <class T>
__global__ void fold_pixels(const T* columns, T* y, Windows w, Index batch, Index channels) {
  const Index at = cuda::thread_index(), plane = at / w.pixels();
  if (plane >= batch * channels) return;
  columns += (plane % channels * w.taps() * batch + plane / channels) * w.count();
  y[at] = T(sum_over_readers(
      w, at % w.pixels(), [&](Index window, Index tap) -> float { return columns[tap * batch * w.count() + window]; }));
}

}  // namespace

void Unfold::cuda(Stream stream) {
  const Windows w = windows();
  cuda::with_float(x.dtype(), [&]<class T>() {
    cuda::launch(unfold_windows<T>, cuda::per_item(columns.numel() / w.taps()), stream, x.data<T>(), columns.data<T>(),
                 w, x.size(0), x.size(1));
  });
}

void Fold::cuda(Stream stream) {
  cuda::with_float(y.dtype(), [&]<class T>() {
    cuda::launch(fold_pixels<T>, cuda::per_item(y.numel()), stream, columns.data<T>(), y.data<T>(), windows(),
                 y.size(0), y.size(1));
  });
}

}  // namespace pb::ops
