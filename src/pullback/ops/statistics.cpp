#include <pullback/autograd/stop_gradient.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/detail/samples.h>
#include <pullback/ops/statistics.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include <cmath>

namespace pb {
namespace ops {
namespace {

/// x - mean(x), in at least fp32.
Tensor deviations(const Tensor& x, const Shape& axes) {
  const Tensor terms = to(x, widened(x.dtype()));
  return terms - mean(terms, axes, true);
}

/// A result or its cotangent, with the reduced axes back in place.
Tensor with_kept_axes(const Tensor& result, const Tensor& x, const Shape& axes) {
  return reshape(result, Reduction(x.shape(), axes).result(true));
}

/// Multiplies halves pairwise, so that no derivative needs a division. The axis stays, with size 1.
Tensor product_along(Tensor x, Index axis) {
  if (x.size(axis) == 0) x = pad(x, axis, 0, 1, 1);
  Tensor left_over = ones({}, x.options());
  while (x.size(axis) > 1) {
    const Index half = x.size(axis) / 2, odd = x.size(axis) % 2;
    const std::vector<Tensor> parts = split(x, {half, half, odd}, axis);
    if (odd > 0) left_over = left_over * parts[2];
    x = parts[0] * parts[1];
  }
  return x * left_over;
}

}  // namespace

void Var::shapes(Dims& d) const {
  const Reduction reduction(x.shape(), axes);
  require(correction >= 0, "correction must not be negative, got ", correction);
  require(divisor() > 0, "a variance with correction = ", correction, " needs more elements than that, but x (", x,
          ") has ", reduction.length, " to reduce");
  d.axes("R") = reduction.result(keep);
}

void Var::compose() { y = to(sum(square(deviations(x, axes)), axes, keep) / divisor(), x.dtype()); }

void Var::vjp() {
  const Tensor g = to(with_kept_axes(y.grad, x, axes), widened(x.dtype()));
  x.grad = deviations(x, axes) * (g * (2 / divisor()));
}

void Var::samples(Samples& s) {
  detail::reduction_samples(s, " correction=0");
  s.test("x=5x37 axes=1");
  s.test("x=40x3 axes=0 correction=2.5", [](Draw& d) { d.normal("x", 100, 1); });
  s.refuses("x=3x1 axes=1", "needs more elements");
  s.refuses("x=3x0 axes=1 correction=0", "needs more elements");
  s.refuses("x=3 correction=-1", "negative");
}

void Logsumexp::compose() {
  const Tensor z = to(x, widened(x.dtype()));
  Tensor shift = zeros(Reduction(x.shape(), axes).result(true), z.options());
  if (x.numel() > 0) {
    const Tensor top = stop_gradient(max(z, axes, true));
    shift = where(abs(top) < HUGE_VAL, top, shift);
  }
  const Tensor total = log(sum(exp(z - shift), axes, keep));
  y = to(total + reshape(shift, total.shape()), x.dtype());
}

void Logsumexp::vjp() {
  // A bf16 y is too coarse for an exponent.
  const Tensor z = to(x, widened(x.dtype()));
  const Tensor total = z.dtype() == x.dtype() ? with_kept_axes(y, x, axes) : logsumexp(z, axes, true);
  x.grad = exp(z - total) * with_kept_axes(y.grad, x, axes);
}

void Logsumexp::samples(Samples& s) {
  detail::reduction_samples(s);
  s.test("x=2x0x3 axes=1").exact();
  s.test("x=3x40 axes=1", [](Draw& d) { d.normal("x", 100, 1); });
  s.test("x=3x72 axes=1", [](Draw& d) {
     d.map("x", [](Index i, double x) { return i % 72 < 67 ? -HUGE_VAL : x; });
   }).no_gradcheck("x holds -inf");
}

void Prod::shapes(Dims& d) const {
  d.axes("R") = Reduction(x.shape(), axes).result(keep);
  if (!is_float(x.dtype())) d.options.dtype = DType::int64;
}

void Prod::compose() {
  const Reduction reduction(x.shape(), axes);
  const Shape kept = reduction.result(true);
  Tensor product = to(x, is_float(x.dtype()) ? widened(x.dtype()) : DType::int64);
  if (kept == x.shape()) product = clone(product);
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (kept[axis] != x.size(axis)) product = product_along(product, axis);
  }
  y = reshape(is_float(x.dtype()) ? to(product, x.dtype()) : product, reduction.result(keep));
}

void Prod::samples(Samples& s) {
  const auto near_one = [](Draw& d) {
    d.map("x", [](Index /*i*/, double x) { return std::copysign(std::exp((std::abs(x) - 0.8) / 8), x); });
  };
  s.test("x=3x5");
  s.test("x=2x3x4 axes=1");
  s.test("x=2x3x4x5 axes=0,2 keep=true");
  s.test("x=3x1x4 axes=1");
  s.test("x=2x0x3 axes=1").exact();
  s.test("x=5x131 axes=-1", near_one);
  s.test("x=3x3 axes=1", [](Draw& d) { d.values("x", {2, 0, -3, 0, 5, 0, 1.5, -2, 4}); });
  s.test("x=3x3 axes=0", [](Draw& d) { d.values("x", {0.5, -0.5, 2, -0.5, -0.5, 3, 4, 1, 1}); });
  s.test("x=0x3 axes=1");
  s.test("x=2x131x8 axes=1", near_one);
  s.large("x=300x2051 axes=1", near_one);
  s.large("x=2x20001 axes=1", [](Draw& d) {
    d.map("x", [](Index i, double x) { return i == 7 ? 0 : std::copysign(i % 1000 == 0 ? 1.5 : 1, x); });
  });
  s.refuses("x=2x3 axes=2", "axis");
  s.refuses("x=2x3 axes=1,-1", "twice");
}

}  // namespace ops

Tensor var(const Tensor& x, const Axes& axes, Keep keep, double correction, Location where) {
  return call(ops::Var{.x = x, .axes = axes, .keep = keep, .correction = correction}, where).y;
}

Tensor stddev(const Tensor& x, const Axes& axes, Keep keep, double correction, Location where) {
  const Tensor variance = var(x, axes, keep, correction, where), is_flat = variance == 0;
  return pb::where(is_flat, 0, sqrt(pb::where(is_flat, 1, variance), where));
}

Tensor logsumexp(const Tensor& x, const Axes& axes, Keep keep, Location where) {
  return call(ops::Logsumexp{.x = x, .axes = axes, .keep = keep}, where).y;
}

Tensor prod(const Tensor& x, const Axes& axes, Keep keep, Location where) {
  return call(ops::Prod{.x = x, .axes = axes, .keep = keep}, where).y;
}

Tensor any(const Tensor& x, const Axes& axes, Keep keep, Location where) {
  return sum(to(x, DType::boolean, where), axes, keep, where) > 0;
}

Tensor all(const Tensor& x, const Axes& axes, Keep keep, Location where) {
  return sum(Operand(x, where) == 0, axes, keep, where) == 0;
}

}  // namespace pb
