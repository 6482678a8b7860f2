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

void Randint::shapes(Dims& d) const {
  require(low < high, "low must be below high, got ", low, " and ", high);
  d.axes("S") = shape;
}

void Randint::samples(Samples& s) {
  s.fill(draw_key);
  s.test("shape=3x343 low=-2 high=5").exact();
  s.refuses("shape=3 low=1 high=1", "below high");
}

void Categorical::samples(Samples& s) {
  s.fill(draw_key);
  s.test("N=3x43 K=5").exact();
  s.test("N=3 K=2050").exact();
  s.test("N= K=1").exact();
  s.test("N=40 K=67", [](Draw& d) {
     d.map("logits", [](Index i, double x) { return i % 5 == 0 ? x : -HUGE_VAL; });
   }).exact();
  s.large("N=33 K=50257").exact();
  s.refuses("N=2 K=0", "no classes");
  for (const double bad : {-HUGE_VAL, HUGE_VAL, double{NAN}}) {
    s.refuses("N=2 K=2", "row 1 of", [bad](Draw& d) { d.values("logits", {0, 0, -HUGE_VAL, bad}); });
  }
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

Tensor randint(const Shape& shape, Index low, Index high, Device device, Location where) {
  return call(ops::Randint{next_key(device), shape, low, high}, where).y;
}

Tensor categorical(const Tensor& logits, Location where) {
  return call(ops::Categorical{.logits = logits, .key = next_key(logits.device())}, where).ids;
}

Tensor dropout(const Tensor& x, double p, Location where) {
  if (p == 0) return x;
  return call(ops::Dropout{.x = x, .key = next_key(x.device()), .p = p}, where).y;
}

}  // namespace pb
