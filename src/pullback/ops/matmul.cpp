#include <pullback/ops/copy.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {
namespace {

/// The gradient of a broadcast operand is a sum of products, which must not be rounded one by one.
Tensor product_for(const Field& operand, const Tensor& y, const Tensor& left, const Tensor& right) {
  const bool broadcast = operand.shape().slice(0, operand.rank() - 2) != y.shape().slice(0, y.rank() - 2);
  const Tensor product =
      call(Matmul{.a = left, .b = right, .widen = broadcast || operand.grad_dtype() != operand.dtype()}).y;
  return broadcast ? sum_to(product, operand.shape()) : product;
}

}  // namespace

Tensor Matmul::batched(const Tensor& operand) const {
  return operand.expanded(y.shape().slice(0, y.rank() - 2) + Shape{operand.size(-2), operand.size(-1)});
}

void Matmul::shapes(Dims& d) const {
  d.axes("S") = broadcast_shapes(d.axes("A"), d.axes("B"));
  if (widen) d.options.dtype = widened(d.options.dtype);
}

void Matmul::vjp() {
  const Tensor g = to(y.grad, a.dtype());
  if (a.wants_grad()) a.grad = product_for(a, y, g, transpose(b));
  if (b.wants_grad()) b.grad = product_for(b, y, transpose(a), g);
}

void Matmul::samples(Samples& s) {
  s.test("A= B= M=5 K=7 N=3");
  s.test("A=3 B=3 M=16 K=24 N=8");
  s.test("A=2x1 B=3 M=4 K=9 N=5 widen=true");
  s.test("A=2 B= M=1 K=33 N=1");
  s.test("A= B= M=130 K=72 N=257");
  s.refuses("A=2 B=3 M=2 K=2 N=2", "do not broadcast");
  s.large("A=70000 B=70000 M=2 K=8 N=8");
  s.bench("matmul", "A= B= M=8192 K=8192 N=8192")
      .work({.flop = 2.0 * 8192 * 8192 * 8192}, {.flop = 4.0 * 8192 * 8192 * 8192});
}

void Linear::vjp() {
  const Tensor g = reshape(y.grad, {y.rows(), y.cols()});
  if (x.wants_grad()) x.grad = reshape(matmul(g, weight), x.shape());
  if (weight.wants_grad()) weight.grad = call(Matmul{transpose(g), reshape(x, {x.rows(), x.cols()}), true}).y;
  if (bias.wants_grad()) bias.grad = sum_to(g, bias.shape(), widened(g.dtype()));
}

void Linear::samples(Samples& s) {
  s.test("N=2x5 K=16 O=24");
  s.test("N=3x7 K=13 O=5 +bias");
  s.test("N= K=8 O=8 +bias");
  s.test("N=129 K=64 O=136 +bias");
}

}  // namespace ops

Tensor matmul(const Tensor& a, const Tensor& b, Location where) {
  if (a.defined() && b.defined()) {
    if (b.rank() == 1 && a.rank() >= 1) return squeeze(matmul(a, unsqueeze(b, 1, where), where), -1, where);
    if (a.rank() == 1 && b.rank() >= 2) return squeeze(matmul(unsqueeze(a, 0, where), b, where), -2, where);
    if (a.rank() > 2 && b.rank() == 2 && a.cols() == b.size(0)) {  // one large product beats a batch of small ones
      const Tensor flat = matmul(reshape(a, {a.rows(), a.cols()}, where), b, where);
      return reshape(flat, a.shape().slice(0, a.rank() - 1) + Shape{b.cols()}, where);
    }
  }
  return call(ops::Matmul{.a = a, .b = b}, where).y;
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias, Location where) {
  return call(ops::Linear{.x = x, .weight = weight, .bias = bias}, where).y;
}

}  // namespace pb
