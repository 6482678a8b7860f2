#include <pullback/ops/concat.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {
namespace {

Index checked_sum(Index a, Index b) {
  Index sum = 0;
  require(!__builtin_add_overflow(a, b, &sum), "the size of the axis overflows");
  return sum;
}

/// Calls `f(part, its place in whole)` for each part in turn.
template <class F>
void for_each_place(std::vector<Field>& parts, const Tensor& whole, Index axis, const F& f) {
  Index start = 0;
  for (Field& part : parts) {
    f(part, whole.narrowed(axis, start, part.size(axis)));
    start += part.size(axis);
  }
}

}  // namespace

void Concat::shapes(Dims& d) const {
  require(!parts.empty(), "parts is empty");
  Shape& joined = d.axes("S") = parts[0].shape();
  const int at = axis_index(axis, joined.rank());
  for (std::size_t i = 1; i < parts.size(); ++i) {
    Shape shape = parts[i].shape();
    if (shape.rank() == joined.rank()) shape[at] = joined[at];
    require(shape == joined, "parts.", i, " must match parts.0, ", parts[0], ", on every axis but ", axis, ", got ",
            parts[i]);
    joined[at] = checked_sum(joined[at], parts[i].size(at));
  }
}

void Concat::forward() {
  for_each_place(parts, y, axis, [](const Field& part, const Tensor& place) { assign(place, part); });
}

void Concat::vjp() {
  for_each_place(parts, y.grad, axis, [](Field& part, const Tensor& place) {
    if (part.wants_grad()) part.grad = place;
  });
}

void Concat::samples(Samples& s) {
  s.test("parts=2x3,2x0,2x17 axis=-1").exact();
  s.test("parts=1x2x8,3x2x8 axis=0").exact();
  s.refuses("parts=2x3,3x3 axis=1", "parts.1");
}

void Split::shapes(Dims& /*d*/) const {
  Index total = 0;
  for (const Index size : sizes) {
    require(size >= 0, "sizes must not be negative, got ", size);
    total = checked_sum(total, size);
  }
  require(total == x.size(axis), "sizes must add up to ", x.size(axis), " (axis ", axis, " of x: ", x, "), got ",
          comma_separated(sizes));
}

void Split::forward() {
  parts.clear();
  Index start = 0;
  for (const Index size : sizes) {
    parts.emplace_back().set(x.narrowed(axis, start, size));
    start += size;
  }
}

void Split::vjp() {
  x.grad = empty(x.shape(), x.options(x.grad_dtype()));
  for_each_place(parts, x.grad, axis, [](const Field& part, const Tensor& place) {
    part.grad.defined() ? assign(place, part.grad) : fill(place, 0);
  });
}

void Split::samples(Samples& s) {
  s.test("S=2x20 sizes=3,0,17 axis=-1").exact();
  s.test("S=10x8 sizes=1,1,1,1,1,1,1,1,1,1 axis=0").exact();
  s.refuses("S=2x5 sizes=2,2 axis=1", "add up to 5");
  s.refuses("S=5 sizes=6,-1", "negative");
}

void Pad::shapes(Dims& d) const {
  require(before >= 0 && after >= 0, "before and after must not be negative, got ", before, " and ", after);
  Shape& padded = d.axes("P") = x.shape();
  padded[axis_index(axis, x.rank())] = checked_sum(x.size(axis), checked_sum(before, after));
}

void Pad::forward() {
  fill(y.narrowed(axis, 0, before), value);
  assign(y.narrowed(axis, before, x.size(axis)), x);
  fill(y.narrowed(axis, before + x.size(axis), after), value);
}

void Pad::vjp() { x.grad = slice(y.grad, axis, before, before + x.size(axis)); }

void Pad::samples(Samples& s) {
  s.test("S=2x5x3 axis=1 before=2 after=1 value=-1.5").exact();
  s.test("S=3x9 axis=-1 after=7").exact();
  s.refuses("S=4 before=-1", "negative");
}

}  // namespace ops

Tensor concat(const std::vector<Tensor>& parts, Axis axis, Location where) {
  return call(ops::Concat{.parts = parts, .axis = axis}, where).y;
}

std::vector<Tensor> split(const Tensor& x, const std::vector<Index>& sizes, Axis axis, Location where) {
  return call(ops::Split{.x = x, .sizes = sizes, .axis = axis}, where).parts.tensors();
}

Tensor pad(const Tensor& x, Axis axis, Index before, Index after, double value, Location where) {
  return call(ops::Pad{.x = x, .axis = axis, .before = before, .after = after, .value = value}, where).y;
}

}  // namespace pb
