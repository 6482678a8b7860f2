#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/softmax.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include <cmath>

namespace pb {
namespace ops {
namespace {

void softmax_samples(Samples& s) {
  s.test("N= D=1");
  s.test("N=2x3 D=7");
  s.test("N=70 D=8");
  s.test("N=3 D=131");
  s.test("N=2 D=1032");
  s.test("N=0 D=5");
  s.test("N=2 D=0");
  s.test("N=3 D=40", [](Draw& d) { d.normal("x", 1e4, 1); }).no_gradcheck("a step is too coarse at 1e4");
  s.large("N=5 D=50257");
  s.large("N=3 D=151936");
}

}  // namespace

void Softmax::vjp() {
  const Tensor weighted = widened(y.grad) * y;
  x.grad = weighted - y * sum(weighted, -1, true);
}

void LogSoftmax::vjp() { x.grad = y.grad - exp(widened(y)) * sum(widened(y.grad), -1, true); }

void Softmax::samples(Samples& s) {
  softmax_samples(s);
  s.test("N=3 D=72", [](Draw& d) {
     d.map("x", [](Index i, double x) { return i % 72 < 67 ? -HUGE_VAL : x; });
   }).no_gradcheck("x holds -inf");
}

void LogSoftmax::samples(Samples& s) { softmax_samples(s); }

}  // namespace ops

namespace {

template <class Op>
Tensor along(const Tensor& x, Index axis, Location where) {
  if (axis == -1 || axis == x.rank() - 1) return call(Op{.x = x}, where).y;
  require(axis >= -x.rank() && axis < x.rank(), Op::op_name, ": axis ", axis, " is out of range for x, ", x,
          "\n  called at ", where);
  return transpose(call(Op{.x = transpose(x, axis, -1, where)}, where).y, axis, -1, where);
}

}  // namespace

Tensor softmax(const Tensor& x, Axis axis, Location where) { return along<ops::Softmax>(x, axis, where); }

Tensor log_softmax(const Tensor& x, Axis axis, Location where) { return along<ops::LogSoftmax>(x, axis, where); }

}  // namespace pb
