#include <pullback/ops/random.h>

namespace pb {
namespace ops {
namespace {

void set_result(Dims& d, const Shape& shape, DType dtype) {
  require(is_float(dtype), "dtype must be a float dtype, got ", dtype);
  d.axes("S") = shape;
  d.options.dtype = dtype;
}

void draw_key(Draw& d) { d.integers("key", 0, 1 << 20); }

}  // namespace

void Uniform::shapes(Dims& d) const {
  require(low <= high && std::isfinite(high - low), "low and high must be finite and in order, got ", low, " and ",
          high);
  set_result(d, shape, dtype);
}

void Uniform::samples(Samples& s) {
  s.fill(draw_key);
  s.test("shape=3x343 low=-2 high=5").exact();
  s.refuses("shape=3 low=1 high=0", "in order");
  s.refuses("shape=3 dtype=int32", "float");
}

void Normal::shapes(Dims& d) const {
  require(deviation >= 0, "deviation must not be negative, got ", deviation);
  set_result(d, shape, dtype);
}

void Normal::samples(Samples& s) {
  s.fill(draw_key);
  s.test("shape=3x343 mean=1 deviation=0.5").exact();
  s.refuses("shape=3 deviation=-1", "deviation");
}

void Dropout::samples(Samples& s) {
  s.fill(draw_key);
  s.test("S=3x343 p=0.5").exact();
  s.test("S=2x16 p=0.1");
  s.test("S=7 p=1").exact();
  s.refuses("S=3 p=1.5", "p must");
}

}  // namespace ops

Tensor uniform(const Shape& shape, TensorOptions options, double low, double high, Location where) {
  return call(ops::Uniform{next_key(options.device), shape, options.dtype, low, high}, where).y;
}

Tensor normal(const Shape& shape, TensorOptions options, double mean, double deviation, Location where) {
  return call(ops::Normal{next_key(options.device), shape, options.dtype, mean, deviation}, where).y;
}

Tensor dropout(const Tensor& x, double p, Location where) {
  if (p == 0) return x;
  return call(ops::Dropout{.x = x, .key = next_key(x.device()), .p = p}, where).y;
}

}  // namespace pb
