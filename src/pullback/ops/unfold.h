// Windows that slide over images, [N, C, H, W]: their geometry, and laying them out as columns.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// How windows move along one axis. Tap k of window o reads position o stride - padding + k dilation.
struct Sweep {
  Index size, taps, stride, padding, dilation, windows;

  /// Outside [0, size) if that is padding.
  PB_HOST_DEVICE Index position(Index window, Index tap) const { return window * stride - padding + tap * dilation; }
  /// The window whose tap `tap` reads `position`, or -1.
  PB_HOST_DEVICE Index reader(Index position, Index tap) const {
    const Index start = position + padding - tap * dilation;
    return start >= 0 && start % stride == 0 && start / stride < windows ? start / stride : -1;
  }
};

/// The windows of one plane. Pixels, taps and windows are each numbered in row-major order.
struct Windows {
  /// Each setting is one number, or a height and a width. Throws unless at least one window fits.
  Windows(const Shape& size, const Shape& kernel, const Shape& stride, const Shape& padding, const Shape& dilation);

  PB_HOST_DEVICE Index pixels() const { return down.size * across.size; }
  PB_HOST_DEVICE Index taps() const { return down.taps * across.taps; }
  PB_HOST_DEVICE Index count() const { return down.windows * across.windows; }

  /// The pixel under tap (i, j) of window (row, column), or -1 for padding.
  PB_HOST_DEVICE Index pixel(Index row, Index column, Index i, Index j) const {
    const Index y = down.position(row, i), x = across.position(column, j);
    return y >= 0 && y < down.size && x >= 0 && x < across.size ? y * across.size + x : -1;
  }
  /// The same by the tap's number; -1 also if there is no such tap.
  PB_HOST_DEVICE Index pixel(Index row, Index column, Index tap) const {
    return tap >= 0 && tap < taps() ? pixel(row, column, tap / across.taps, tap % across.taps) : -1;
  }

  Sweep down, across;
};

/// columns[c T + t, n, l] = tap t of the T in window l of x[n, c], or 0 in the padding. With the batch inside the taps,
/// a convolution and each of its gradients is one large product.
struct Unfold {
  In<"N C H W"> x;
  Shape kernel, stride = {1}, padding = {0}, dilation = {1};
  Out<"P N L"> columns{};
  PB_OP("unfold", x, kernel, stride, padding, dilation, columns);
  static constexpr bool native_fp32 = true;

  Windows windows() const { return {x.shape().slice(2, 4), kernel, stride, padding, dilation}; }
  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

/// The adjoint of `unfold`: each pixel of images of `size` is the sum, in a fixed order, of the taps that cover it.
struct Fold {
  In<"P N L"> columns;
  Shape size, kernel, stride = {1}, padding = {0}, dilation = {1};
  Out<"N C H W"> y{};
  PB_OP("fold", columns, size, kernel, stride, padding, dilation, y);
  static constexpr bool native_fp32 = true;

  Windows windows() const { return {size, kernel, stride, padding, dilation}; }
  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp() { columns.grad = call(Unfold{y.grad, kernel, stride, padding, dilation}).columns; }
  static void samples(Samples& s);
};

}  // namespace ops

/// A setting for both axes of an image: `3`, or `{3, 5}` for the height and the width.
struct Size2d : Shape {
  Size2d() = default;
  Size2d(Whole auto both) : Size2d(both, both) {}  // NOLINT(google-explicit-constructor)
  Size2d(Index height, Index width) : Shape{height, width} {}
};

}  // namespace pb
