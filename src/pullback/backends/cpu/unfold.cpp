#include <pullback/backends/cpu/parallel.h>
#include <pullback/ops/unfold.h>

namespace pb::ops {
namespace {

/// The first and the past-the-end window in which a tap is not padding.
std::pair<Index, Index> unpadded(const Sweep& sweep, Index tap) {
  const auto first_from = [&](Index position) {
    return std::min(ceil_div(std::max<Index>(position - sweep.position(0, tap), 0), sweep.stride), sweep.windows);
  };
  return {first_from(0), first_from(sweep.size)};
}

/// Calls `f(offset in the images, offset in the columns, count)` for each run of one tap along a row of windows. A
/// plane belongs to one thread, which takes its taps in order.
template <class F>
void for_each_run(const Windows& w, const Tensor& images, const F& f) {
  const Index batch = images.size(0), channels = images.size(1);
  cpu::parallel_for(batch * channels, cpu::row_grain(w.taps() * w.count()), [&](Index begin, Index end) {
    for (Index tap = 0; tap < w.taps(); ++tap) {
      const Index i = tap / w.across.taps, j = tap % w.across.taps;
      const auto [top, bottom] = unpadded(w.down, i);
      const auto [left, right] = unpadded(w.across, j);
      for (Index plane = begin; plane < end && left < right; ++plane) {
        const Index line = (plane % channels * w.taps() + tap) * batch + plane / channels;
        for (Index row = top; row < bottom; ++row) {
          f(plane * w.pixels() + w.pixel(row, left, i, j), line * w.count() + row * w.across.windows + left,
            right - left);
        }
      }
    }
  });
}

}  // namespace

void Unfold::cpu() {
  const Windows w = windows();
  with_type<double, float>(x.dtype(), [&]<class T>() {
    const T* from = x.data<T>();
    T* to = columns.data<T>();
    std::fill_n(to, columns.numel(), T{0});
    for_each_run(w, x, [=, step = w.across.stride](Index pixel, Index column, Index count) {
      for (Index k = 0; k < count; ++k) to[column + k] = from[pixel + k * step];
    });
  });
}

void Fold::cpu() {
  const Windows w = windows();
  with_type<double, float>(y.dtype(), [&]<class T>() {
    const T* from = columns.data<T>();
    T* to = y.data<T>();
    std::fill_n(to, y.numel(), T{0});
    for_each_run(w, y, [=, step = w.across.stride](Index pixel, Index column, Index count) {
      for (Index k = 0; k < count; ++k) to[pixel + k * step] += from[column + k];
    });
  });
}

}  // namespace pb::ops
