// Ops that only change how a storage is read. They launch nothing, and share their input's version counter.
#pragma once

#include <pullback/autograd/call.h>

#include <limits>

namespace pb {
namespace ops {

/// One size may be -1. Where the strides allow no view, y is a dense copy.
struct Reshape {
  In<"*S", any_dtype> x;
  Shape shape;
  Out<"...", view_of<"x">, wide_grad> y{};
  PB_OP("reshape", x, shape, y);
  static constexpr bool is_linear = true;

  void forward();
  void vjp() { x.grad = y.grad.reshaped(x.shape()); }
  static void samples(Samples& s);
};

/// Axis i of y is axis `axes[i]` of x.
struct Permute {
  In<"*S", any_dtype> x;
  Shape axes;
  Out<"...", view_of<"x">, wide_grad> y{};
  PB_OP("permute", x, axes, y);
  static constexpr bool is_linear = true;

  void forward();
  void vjp();
  static void samples(Samples& s);
};

/// As Python's x[start:stop:step] along one axis: negative ends count from the back, and both are clamped.
struct Slice {
  In<"*S", any_dtype> x;
  Index axis = 0, start = 0, stop = std::numeric_limits<Index>::max(), step = 1;
  Out<"...", view_of<"x">, wide_grad> y{};
  PB_OP("slice", x, axis, start, stop, step, y);
  static constexpr bool is_linear = true;

  Tensor part_of(const Tensor& whole) const;
  void forward() { y = part_of(x); }
  void vjp();
  static void samples(Samples& s);
};

struct BroadcastTo {
  In<"*S", any_dtype> x;
  Shape shape;
  Out<"...", view_of<"x">, wide_grad> y{};
  PB_OP("broadcast_to", x, shape, y);
  static constexpr bool is_linear = true;

  void forward() { y = x.expanded(shape); }
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

Tensor reshape(const Tensor& x, const Shape& shape, Location where = {});
Tensor permute(const Tensor& x, const Shape& axes, Location where = {});
Tensor transpose(const Tensor& x, Axis axis_a = -2, Axis axis_b = -1, Location where = {});
Tensor slice(const Tensor& x, Axis axis, Index start, Index stop, Index step = 1, Location where = {});
Tensor broadcast_to(const Tensor& x, const Shape& shape, Location where = {});
/// Inserts an axis of size 1, which becomes axis `axis` of the result.
Tensor unsqueeze(const Tensor& x, Axis axis, Location where = {});
/// Removes an axis of size 1.
Tensor squeeze(const Tensor& x, Axis axis, Location where = {});

}  // namespace pb
