#include <pullback/ops/arithmetic.h>
#include <pullback/ops/arrange.h>
#include <pullback/ops/scatter.h>

namespace pb {
namespace ops {
namespace {

void scatter_samples(Samples& s) {
  const auto below = [](Index length) { return [length](Draw& d) { d.integers("index", 0, length); }; };
  s.test("X=4x7 S=4x2", below(7));
  s.test("X=2x9x5 S=2x4x5 axis=1", below(9));
  s.test("X=3x3 S=300x3 axis=0", below(2));
  s.test("X=2x3 S=2x0");
  s.large("X=300x1001 S=300x700", below(1001));
  s.refuses("X=2x3 S=3x3", "index must have");
  s.refuses("X=2x3 S=2x1", "index holds 3", [](Draw& d) { d.values("index", {0, 3}); });
  s.refuses("X=2x3 S=2x1", "index holds -1", [](Draw& d) { d.values("index", {-1, 0}); });
  s.refuses("X=2x0 S=2x1", "index holds 0");
}

}  // namespace

void Scatter::shapes(Dims& /*d*/) const {
  require(Lookup::along(axis, x, index).picks <= INT32_MAX, "axis ", axis,
          " of index must have fewer than 2^31 entries, got ", index);
}

void Scatter::vjp() {
  if (x.wants_grad()) x.grad = scatter(y.grad, axis, index, 0);
  if (!source.wants_grad()) return;
  Shape line = index.shape().slice(axis_index(axis, index.rank()), index.rank());
  for (int later = 1; later < line.rank(); ++later) line[later] = 1;
  const Tensor order = arange(line[0], index.device()).copy(index.options()).reshaped(line).expanded(index.shape());
  const Tensor winners = scatter(zeros(x.shape(), index.options()), axis, index, order);
  source.grad = where(gather(winners, axis, index) == order, gather(y.grad, axis, index), 0);
}

void Scatter::samples(Samples& s) {
  scatter_samples(s);
  for (Sample& sample : s.all) sample.exact();
}

void ScatterAdd::vjp() {
  if (x.wants_grad()) x.grad = y.grad;
  if (source.wants_grad()) source.grad = gather(y.grad, axis, index);
}

void ScatterAdd::samples(Samples& s) { scatter_samples(s); }

}  // namespace ops

Tensor scatter(const Tensor& x, Axis axis, const Tensor& index, const Tensor& source, Location where) {
  return call(ops::Scatter{.x = x, .axis = axis, .index = index, .source = source}, where).y;
}

Tensor scatter(const Tensor& x, Axis axis, const Tensor& index, double value, Location where) {
  return scatter(x, axis, index, full(index.shape(), value, x.options()), where);
}

Tensor scatter_add(const Tensor& x, Axis axis, const Tensor& index, const Tensor& source, Location where) {
  return call(ops::ScatterAdd{.x = x, .axis = axis, .index = index, .source = source}, where).y;
}

}  // namespace pb
