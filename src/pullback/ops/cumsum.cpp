#include <pullback/ops/cumsum.h>

namespace pb {
namespace ops {

void Cumsum::shapes(Dims& d) const {
  axis_index(axis, x.rank());
  if (!is_float(x.dtype())) d.options.dtype = DType::int64;
}

void Cumsum::vjp() { x.grad = call(Cumsum{.x = y.grad, .axis = axis, .reverse = !reverse}).y; }

void Cumsum::samples(Samples& s) {
  s.test("S=1");
  s.test("S=3x33");
  s.test("S=2x5x3 axis=1 reverse=true");
  s.test("S=131x3 axis=0");
  s.test("S=2x0x3 axis=1");
  s.test("S=2051");
  s.large("S=3x300007");
  s.large("S=2x20011x5 axis=1");
  s.refuses("S=2x3 axis=2", "axis");
}

}  // namespace ops

Tensor cumsum(const Tensor& x, Axis axis, Location where) { return call(ops::Cumsum{.x = x, .axis = axis}, where).y; }

}  // namespace pb
