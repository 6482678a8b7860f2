// Sums, means, maxima and minima over axes.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// How kernels see a reduction: the middle axis of a dense [outer, length, inner].
struct Reduction {
  /// Over `axes` of a tensor of shape `input`, or over all if there are none.
  Reduction(const Shape& input, const Shape& axes);
  /// Over the axes along which `result` was broadcast to `input`.
  static Reduction onto(const Shape& input, const Shape& result);

  /// A view of `x` in whose row-major order the elements are [outer, length, inner]. It is dense if `x` is, unless a
  /// kept axis lies between two reduced ones.
  Tensor arranged(const Tensor& x) const;
  /// The result's shape. With `keep`, the reduced axes stay, with size 1.
  Shape result(bool keep) const;

  Index outer = 1, length = 1, inner = 1;

 private:
  struct Mask {
    unsigned bits;
  };
  Reduction(Mask mask, const Shape& input);
  bool reduces(int axis) const { return ((mask_ >> axis) & 1U) != 0; }

  Shape input_;
  unsigned mask_;
  int last_ = -1;  // the last reduced axis that is longer or shorter than 1
};

/// y = the sum of x over `axes`, or over all if there are none. Integers and booleans give int64.
struct Sum {
  In<"...", any_dtype, strided> x;
  Shape axes;
  bool keep = false;
  Out<"*R", strided> y{};
  PB_OP("sum", x, axes, keep, y);
  static constexpr bool native_fp32 = true, is_linear = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

/// The adjoint of broadcasting: y = x summed down to `shape`. With `widen`, a bf16 x gives an fp32 y.
struct SumTo {
  In<"...", any_dtype, strided> x;
  Shape shape;
  bool widen = false;
  Out<"*R", strided> y{};
  PB_OP("sum_to", x, shape, widen, y);
  static constexpr bool native_fp32 = true, is_linear = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

/// y = the mean of x over `axes`, or over all if there are none. Integers and booleans give fp32.
struct Mean {
  In<"...", any_dtype, strided> x;
  Shape axes;
  bool keep = false;
  Out<"*R", strided> y{};
  PB_OP("mean", x, axes, keep, y);
  static constexpr bool native_fp32 = true, is_linear = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

/// y = the greatest or the least element of x over `axes`, or over all if there are none. NaN wins. `index` is its
/// row-major position among the reduced axes, the lowest in a tie, and only that element gets a gradient.
template <bool Greatest>
struct Extremum {
  In<"...", any_dtype> x;
  Shape axes;
  bool keep = false;
  Out<"*R"> y{};
  Out<"*R", DType::int64, held, saved> index{};
  PB_OP(Greatest ? "max" : "min", x, axes, keep, y, index);
  static constexpr bool native_fp32 = true, is_linear = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

using Max = Extremum<true>;
using Min = Extremum<false>;

}  // namespace ops

/// What to reduce over: `-1`, `{0, 2}`, or `{}` for every axis. `max(x, 0.5)` and `sum(x, true)` do not compile.
struct Axes : Shape {
  Axes() = default;
  // NOLINTBEGIN(google-explicit-constructor)
  Axes(std::initializer_list<Axis> axes) {
    for (const Index axis : axes) push_back(axis);
  }
  Axes(Whole auto axis) : Axes{Axis(axis)} {}
  Axes(Axis axis) : Axes{axis} {}
  Axes(const Shape& axes) : Shape(axes) {}
  // NOLINTEND(google-explicit-constructor)
  explicit Axes(std::span<const Index> axes) : Shape(axes) {}
};

/// Only a bool, so that `sum(x, 0, 1)` does not pass for `sum(x, {0, 1})`.
struct Keep {
  // NOLINTBEGIN(google-explicit-constructor)
  constexpr Keep(std::same_as<bool> auto keep) : keep(keep) {}
  constexpr operator bool() const { return keep; }
  // NOLINTEND(google-explicit-constructor)
  bool keep;
};

/// With `keep`, the reduced axes stay, with size 1. Sums run in at least fp32, and an empty one is 0.
/// The mean, maximum or minimum of no elements is an error.
Tensor sum(const Tensor& x, const Axes& axes = {}, Keep keep = false, Location where = {});
Tensor mean(const Tensor& x, const Axes& axes = {}, Keep keep = false, Location where = {});
Tensor max(const Tensor& x, const Axes& axes = {}, Keep keep = false, Location where = {});
Tensor min(const Tensor& x, const Axes& axes = {}, Keep keep = false, Location where = {});

/// The int64 position of the first maximum or minimum, or of the first NaN; row-major if there are several axes.
Tensor argmax(const Tensor& x, const Axes& axes = {}, Keep keep = false, Location where = {});
Tensor argmin(const Tensor& x, const Axes& axes = {}, Keep keep = false, Location where = {});

/// Sums over the axes along which `shape` broadcasts to x's. It is x itself if nothing changes.
Tensor sum_to(const Tensor& x, const Shape& shape, Location where = {});
/// The same, as `result`, with no rounding on the way: a bf16 cotangent can give an fp32 gradient.
Tensor sum_to(const Tensor& x, const Shape& shape, DType result, Location where = {});

}  // namespace pb
