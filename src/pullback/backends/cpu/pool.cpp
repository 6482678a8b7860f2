#include <pullback/backends/channels_last.h>
#include <pullback/backends/cpu/parallel.h>
#include <pullback/ops/pool.h>

namespace pb::ops {
namespace {

/// Calls `f(offset of the plane in x, offset in y, row, column)` for each window. A plane belongs to one thread.
template <class F>
void for_each_window(const Windows& w, const Tensor& x, const F& f) {
  cpu::parallel_for(x.size(0) * x.size(1), cpu::row_grain(w.taps() * w.count()), [&](Index begin, Index end) {
    for (Index plane = begin, at = begin * w.count(); plane < end; ++plane) {
      for (Index row = 0; row < w.down.windows; ++row) {
        for (Index column = 0; column < w.across.windows; ++column) f(plane * w.pixels(), at++, row, column);
      }
    }
  });
}

}  // namespace

void MaxPool2d::cpu() {
  detail::make_dense(x);
  const Windows w = windows();
  with_type<double, float>(x.dtype(), [&]<class T>() {
    const T* from = x.data<T>();
    T* to = y.data<T>();
    Index* taps = index.data<Index>();
    for_each_window(w, x, [&](Index plane, Index at, Index row, Index column) {
      if (!index.given()) taps[at] = choose(from + plane, w, row, column);
      const Index pixel = w.pixel(row, column, taps[at]);
      require(pixel >= 0, "index holds ", taps[at], ", which is padding or outside [0, ", w.taps(), ")");
      to[at] = from[plane + pixel];
    });
  });
}

void MaxPool2d::cpu_vjp() {
  detail::make_dense(y.grad);
  const Windows w = windows();
  with_type<double, float>(x.dtype(), [&]<class T>() {
    const T* dy = y.grad.data<T>();
    T* dx = x.grad.data<T>();
    const Index* taps = index.data<Index>();
    for_each_window(w, x, [&](Index plane, Index at, Index row, Index column) {
      dx[plane + w.pixel(row, column, taps[at])] += dy[at];
    });
  });
}

}  // namespace pb::ops
