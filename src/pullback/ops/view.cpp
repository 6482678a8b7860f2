#include <pullback/ops/detail/checks.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {

void Reshape::forward() {
  Shape sizes = shape;
  if (const Index axis = std::find(shape.begin(), shape.end(), -1) - shape.begin(); axis < shape.rank()) {
    require(std::count(shape.begin(), shape.end(), -1) == 1, "only one size may be -1, got the shape ", shape);
    sizes[axis] = 1;
    const Index known = sizes.numel();
    require(known > 0 && x.numel() % known == 0, "cannot reshape ", x, " to ", shape);
    sizes[axis] = x.numel() / known;
  }
  y = x.reshaped(sizes);
}

void Reshape::samples(Samples& s) {
  s.test("S=2x3x4 shape=6x4").exact();
  s.test("S=4x6 shape=2,-1,1,3").exact();
  s.test("S=1x1 shape=").exact();
  s.refuses("S=2x3 shape=4x2", "cannot reshape");
  s.refuses("S=2x3 shape=-1,-1", "only one size");
}

void Permute::forward() {
  require(axes.rank() == x.rank(), "axes must list each axis of ", x, " once, got ", axes);
  Shape shape, strides;
  unsigned seen = 0;
  for (const Index axis : axes) {
    seen |= 1U << axis_index(axis, x.rank());
    shape.push_back(x.size(axis));
    strides.push_back(x.stride(axis));
  }
  require(seen + 1 == 1U << x.rank(), "axes must list each axis of ", x, " once, got ", axes);
  y = x.view(shape, strides);
}

void Permute::vjp() {
  Shape strides = x.shape();
  for (int i = 0; i < axes.rank(); ++i) strides[axes[i]] = y.grad.stride(i);
  x.grad = y.grad.view(x.shape(), strides);
}

void Permute::samples(Samples& s) {
  s.test("S=2x3x4 axes=1,2,0").exact();
  s.test("S=3x5 axes=-1,0").exact();
  s.refuses("S=2x3 axes=0,0", "once");
  s.refuses("S=2x3 axes=0,2", "out of range");
}

Tensor Slice::part_of(const Tensor& whole) const {
  require(step > 0, "step must be positive, got ", step);
  const Index size = whole.size(axis);
  const auto clamped = [&](Index end) { return std::clamp<Index>(end < 0 ? end + size : end, 0, size); };
  const Index first = clamped(start), span = clamped(stop) - first;
  Shape shape = whole.shape(), strides = whole.strides();
  shape[axis] = span > 0 ? (span - 1) / step + 1 : 0;
  if (shape[axis] > 1) strides[axis] *= step;
  return whole.view(shape, strides, first * whole.stride(axis));
}

void Slice::vjp() {
  x.grad = zeros(x.shape(), y.grad.options());
  assign(part_of(x.grad), y.grad);
}

void Slice::samples(Samples& s) {
  s.test("S=3x9 axis=1 start=1 stop=-2").exact();
  s.test("S=7x2x3 axis=0 start=-6 step=2").exact();
  s.test("S=3x4 axis=-1 start=3 stop=1").exact();
  s.refuses("S=4 step=0", "step");
  s.refuses("S=4 axis=1", "out of range");
}

void BroadcastTo::vjp() { x.grad = sum_to(y.grad, x.shape(), widened(x.dtype())); }

void BroadcastTo::samples(Samples& s) {
  s.test("S=3x1 shape=2x3x5");
  s.test("S= shape=4");
  s.refuses("S=3 shape=3x2", "cannot broadcast");
}

}  // namespace ops

Tensor reshape(const Tensor& x, const Shape& shape, Location where) {
  return call(ops::Reshape{.x = x, .shape = shape}, where).y;
}

Tensor permute(const Tensor& x, const Shape& axes, Location where) {
  return call(ops::Permute{.x = x, .axes = axes}, where).y;
}

Tensor transpose(const Tensor& x, Axis axis_a, Axis axis_b, Location where) {
  Shape axes;
  for (int axis = 0; axis < x.rank(); ++axis) axes.push_back(axis);
  std::swap(axes[detail::checked_axis("transpose", axis_a, x.rank(), where)],
            axes[detail::checked_axis("transpose", axis_b, x.rank(), where)]);
  return permute(x, axes, where);
}

Tensor slice(const Tensor& x, Axis axis, Index start, Index stop, Index step, Location where) {
  return call(ops::Slice{.x = x, .axis = axis, .start = start, .stop = stop, .step = step}, where).y;
}

Tensor broadcast_to(const Tensor& x, const Shape& shape, Location where) {
  return call(ops::BroadcastTo{.x = x, .shape = shape}, where).y;
}

Tensor unsqueeze(const Tensor& x, Axis axis, Location where) {
  const int at = detail::checked_axis("unsqueeze", axis, x.rank() + 1, where);
  return reshape(x, x.shape().slice(0, at) + Shape{1} + x.shape().slice(at, x.rank()), where);
}

Tensor squeeze(const Tensor& x, Axis axis, Location where) {
  const int at = detail::checked_axis("squeeze", axis, x.rank(), where);
  require(x.size(at) == 1, "squeeze: axis ", axis, " of ", x, " must have size 1\n  called at ", where);
  return reshape(x, x.shape().slice(0, at) + x.shape().slice(at + 1, x.rank()), where);
}

}  // namespace pb
