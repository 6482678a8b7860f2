#include <pullback/ops/random.h>
#include <pullback/ops/scatter.h>
#include <pullback/ops/sort.h>

#include <cmath>

namespace pb {
namespace ops {
namespace {

void check_sorted_axis(const Tensor& x, Index axis) {
  require(x.size(axis) <= INT32_MAX, "axis ", axis, " of x must have fewer than 2^31 elements, got ", x);
}

template <class Op>
void unsort_cotangent(Op& op) {
  op.x.grad = scatter(zeros(op.x.shape(), op.y.grad.options()), op.axis, op.index, op.y.grad);
}

/// Lines on both sides of the length at which the GPU changes its method. `reversed` turns the order round.
void ordering_samples(Samples& s, const std::string& few, const std::string& reversed) {
  const auto ties = [](Draw& d) { d.integers("x", -3, 3); };
  const auto extremes = [](Draw& d) {
    d.map("x", [](Index i, double x) { return std::array{x, HUGE_VAL, -0.0, -HUGE_VAL, 0.0}[i % 5]; });
  };
  for (const std::string& attrs : {few, few + reversed}) {
    s.test("S=5x7" + attrs);
    s.test("S=2x9x3 axis=1" + attrs, ties);
    s.test("S=3x300" + attrs, ties);
    s.test("S=257x2 axis=0" + attrs);
    s.test("S=1031" + attrs, extremes).no_gradcheck("x holds infinities");
    s.large("S=33x50257" + attrs);
  }
  s.test("S=0x4" + few);
  s.large("S=70001x64" + few);
  for (Sample& sample : s.all) sample.exact();
  s.refuses("S=2x3 axis=2" + few, "axis");
}

}  // namespace

void Sort::shapes(Dims& /*d*/) const { check_sorted_axis(x, axis); }

void Sort::vjp() { unsort_cotangent(*this); }

void Sort::samples(Samples& s) {
  s.test("S=3x0");
  s.test("S=3x1");
  ordering_samples(s, "", " descending=true");
}

void Topk::shapes(Dims& d) const {
  check_sorted_axis(x, axis);
  require(k >= 0 && k <= x.size(axis), "k must be from 0 to ", x.size(axis), " (axis ", axis, " of x: ", x, "), got ",
          k);
  (d.axes("K") = x.shape())[axis] = k;
}

void Topk::vjp() { unsort_cotangent(*this); }

void Topk::samples(Samples& s) {
  s.test("S=3x5 k=0");
  s.test("S=3x5 k=5");
  ordering_samples(s, " k=3", " largest=false");
  s.refuses("S=2x3 k=4", "k must");
  s.refuses("S=2x3", "k must");
}

}  // namespace ops

Sorted sort(const Tensor& x, Axis axis, bool descending, Location where) {
  const ops::Sort op = call(ops::Sort{.x = x, .axis = axis, .descending = descending}, where);
  return {op.y, op.index};
}

Sorted topk(const Tensor& x, Index k, Axis axis, bool largest, Location where) {
  const ops::Topk op = call(ops::Topk{.x = x, .k = k, .axis = axis, .largest = largest}, where);
  return {op.y, op.index};
}

Tensor randperm(Index count, Device device, Location where) {
  require(count >= 0, "randperm: count must not be negative, got ", count, "\n  called at ", where);
  return sort(randint({count}, 0, INT64_MAX, device, where), 0, false, where).indices;
}

}  // namespace pb
