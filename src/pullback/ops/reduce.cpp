#include <pullback/autograd/tape.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/reduce.h>

namespace pb {
namespace ops {
namespace {

unsigned mask_of(const Shape& axes, int rank) {
  unsigned mask = 0;
  for (const Index axis : axes) {
    const unsigned bit = 1U << axis_index(axis, rank);
    require((mask & bit) == 0, "axes names axis ", axis, " twice: ", axes);
    mask |= bit;
  }
  return axes.rank() == 0 ? ~0U : mask;
}

}  // namespace

Reduction::Reduction(const Shape& input, const Shape& axes) : Reduction(Mask{mask_of(axes, input.rank())}, input) {}

Reduction::Reduction(Mask mask, const Shape& input) : input_(input), mask_(mask.bits) {
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (reduces(axis) && input[axis] != 1) last_ = axis;
  }
  for (int axis = 0; axis < input.rank(); ++axis) {
    (reduces(axis) ? length : axis < last_ ? outer : inner) *= input[axis];
  }
}

Reduction Reduction::onto(const Shape& input, const Shape& result) {
  require(result.rank() <= input.rank(), "shape ", result, " does not broadcast to that of x, ", input);
  unsigned mask = 0;
  for (int axis = 0; axis < input.rank(); ++axis) {
    const int from_end = axis - input.rank();
    const Index size = -from_end <= result.rank() ? result[from_end] : 1;
    require(size == 1 || size == input[axis], "shape ", result, " does not broadcast to that of x, ", input);
    if (size == 1) mask |= 1U << axis;
  }
  return {Mask{mask}, input};
}

Tensor Reduction::arranged(const Tensor& x) const {
  Shape shape, strides;
  for (int part = 0; part < 3; ++part) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (part != (reduces(axis) ? 1 : axis < last_ ? 0 : 2)) continue;
      shape.push_back(x.size(axis));
      strides.push_back(x.stride(axis));
    }
  }
  return x.view(shape, strides);
}

Shape Reduction::result(bool keep) const {
  Shape shape;
  for (int axis = 0; axis < input_.rank(); ++axis) {
    if (keep || !reduces(axis)) shape.push_back(reduces(axis) ? 1 : input_[axis]);
  }
  return shape;
}

void Sum::shapes(Dims& d) const {
  d.axes("R") = Reduction(x.shape(), axes).result(keep);
  if (!is_float(x.dtype())) d.options.dtype = DType::int64;
}

void Sum::vjp() { x.grad = y.grad.reshaped(Reduction(x.shape(), axes).result(true)).expanded(x.shape()); }

void Sum::samples(Samples& s) {
  detail::reduction_samples(s);
  s.test("x=2x0x3 axes=1").exact();
}

void SumTo::shapes(Dims& d) const {
  Reduction::onto(x.shape(), shape);
  d.axes("R") = shape;
  d.options.dtype = !is_float(x.dtype()) ? DType::int64 : widen ? widened(x.dtype()) : x.dtype();
}

void SumTo::vjp() { x.grad = y.grad.expanded(x.shape()); }

void SumTo::samples(Samples& s) {
  s.test("x=2x3x4");
  s.test("x=2x3x4 shape=4 widen=true");
  s.test("x=2x3x4 shape=3x1");
  s.test("x=2x3 shape=2x3").exact();
  s.test("x=0x3 shape=1x3").exact();
  s.large("x=16x1024x768 shape=768 widen=true");
  s.refuses("x=2x3 shape=2", "does not broadcast");
  s.refuses("x=3 shape=1x3", "does not broadcast");
}

void Mean::shapes(Dims& d) const {
  const Reduction reduction(x.shape(), axes);
  require(reduction.length > 0, "x has no elements to average: it is ", x);
  d.axes("R") = reduction.result(keep);
  if (!is_float(x.dtype())) d.options.dtype = DType::fp32;
}

void Mean::vjp() {
  const Reduction reduction(x.shape(), axes);
  x.grad = (y.grad / static_cast<double>(reduction.length)).reshaped(reduction.result(true)).expanded(x.shape());
}

void Mean::samples(Samples& s) {
  detail::reduction_samples(s);
  s.refuses("x=2x0 axes=1", "no elements");
}

template <bool Greatest>
void Extremum<Greatest>::shapes(Dims& d) const {
  const Reduction reduction(x.shape(), axes);
  require(reduction.length > 0, "x has no elements to choose from: it is ", x);
  d.axes("R") = reduction.result(keep);
}

template <bool Greatest>
void Extremum<Greatest>::samples(Samples& s) {
  detail::reduction_samples(s);
  s.test("x=4x70 axes=1", [](Draw& d) { d.integers("x", -2, 2); });
  s.test("x=70x4 axes=0", [](Draw& d) { d.integers("x", -2, 2); });
  for (Sample& sample : s.all) sample.exact();
  s.refuses("x=2x0 axes=1", "no elements");
}

template void Extremum<true>::shapes(Dims&) const;
template void Extremum<false>::shapes(Dims&) const;
template void Extremum<true>::samples(Samples&);
template void Extremum<false>::samples(Samples&);

}  // namespace ops

Tensor sum(const Tensor& x, const Axes& axes, Keep keep, Location where) {
  return call(ops::Sum{.x = x, .axes = axes, .keep = keep}, where).y;
}

Tensor mean(const Tensor& x, const Axes& axes, Keep keep, Location where) {
  return call(ops::Mean{.x = x, .axes = axes, .keep = keep}, where).y;
}

Tensor max(const Tensor& x, const Axes& axes, Keep keep, Location where) {
  return call(ops::Max{.x = x, .axes = axes, .keep = keep}, where).y;
}

Tensor min(const Tensor& x, const Axes& axes, Keep keep, Location where) {
  return call(ops::Min{.x = x, .axes = axes, .keep = keep}, where).y;
}

Tensor argmax(const Tensor& x, const Axes& axes, Keep keep, Location where) {
  const Untaped untaped;
  return call(ops::Max{.x = x, .axes = axes, .keep = keep}, where).index;
}

Tensor argmin(const Tensor& x, const Axes& axes, Keep keep, Location where) {
  const Untaped untaped;
  return call(ops::Min{.x = x, .axes = axes, .keep = keep}, where).index;
}

Tensor sum_to(const Tensor& x, const Shape& shape, Location where) {
  return x.shape() == shape ? x : call(ops::SumTo{.x = x, .shape = shape}, where).y;
}

Tensor sum_to(const Tensor& x, const Shape& shape, DType result, Location where) {
  if (x.shape() == shape) return to(x, result, where);
  return to(call(ops::SumTo{.x = x, .shape = shape, .widen = result != x.dtype()}, where).y, result, where);
}

}  // namespace pb
