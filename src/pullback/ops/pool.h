// Pooling: one value for each window of each plane of [N, C, H, W].
#pragma once

#include <pullback/ops/unfold.h>

#include <cmath>

namespace pb {
namespace ops {

/// y = the greatest pixel of each window. NaN counts as the greatest, and padding is never chosen. `index` is the
/// pixel's row-major position in its window, the lowest in a tie, and only that pixel gets a gradient.
struct MaxPool2d {
  In<"N C H W", strided> x;
  Shape kernel, stride{}, padding = {0};  ///< With no stride, windows move by the kernel's size.
  Out<"N C OH OW", strided> y{};
  Out<"N C OH OW", DType::int64, held, saved> index{};
  PB_OP("max_pool2d", x, kernel, stride, padding, y, index);
  static constexpr bool native_fp32 = true, is_linear = true;

  /// The tap that wins window (row, column) of a plane.
  template <class T>
  static Index choose(const T* plane, const Windows& w, Index row, Index column) {
    Index best = -1;
    T greatest{};
    for (Index i = 0; i < w.down.taps; ++i) {
      for (Index j = 0; j < w.across.taps; ++j) {
        const Index pixel = w.pixel(row, column, i, j);
        if (pixel < 0) continue;
        if (best < 0 || (!std::isnan(+greatest) && !(plane[pixel] <= greatest))) {
          best = i * w.across.taps + j;
          greatest = plane[pixel];
        }
      }
    }
    return best;
  }

  Windows windows() const;
  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

/// y = the mean of each window, in which padding counts as zeros.
struct AvgPool2d {
  In<"N C H W", strided> x;
  Shape kernel, stride{}, padding = {0};
  Out<"N C OH OW", strided> y{};
  PB_OP("avg_pool2d", x, kernel, stride, padding, y);

  Windows windows() const;
  void shapes(Dims& d) const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void compose();
  static void samples(Samples& s);
};

}  // namespace ops

struct PoolOptions {
  Size2d stride{};     ///< By default, the kernel's size.
  Size2d padding = 0;  ///< On each side; at most half of the kernel.
};

/// Pixels beyond the last whole window are left out.
Tensor max_pool2d(const Tensor& x, const Size2d& kernel, const PoolOptions& options = {}, Location where = {});
Tensor avg_pool2d(const Tensor& x, const Size2d& kernel, const PoolOptions& options = {}, Location where = {});

}  // namespace pb
