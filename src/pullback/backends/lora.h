// `LoraLinear` and `Nf4Linear` on either device, as matrix products. The adapter's product is written first, and the
// weight's accumulates onto it. So no pass adds the two: the long product reads the sum while it waits on arithmetic.
#pragma once

#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>

namespace pb::lora {

/// `multiply(c, a, b, terms)` sets the matrix c to scale a b, plus either its old value or a bias.
struct Terms {
  double scale = 1;
  bool accumulate = false;
  Tensor bias;
};

/// A new matrix: a b in `dtype`.
template <class Multiply>
Tensor product(const Multiply& multiply, const Tensor& a, const Tensor& b, DType dtype, double scale = 1) {
  Tensor c = empty({a.size(0), b.size(1)}, a.options(dtype));
  multiply(c, a, b, Terms{.scale = scale});
  return c;
}

/// Dropout is linear, and so its own VJP.
template <class Op>
Tensor masked(const Op& op, const Tensor& matrix) {
  return op.lora_dropout > 0 ? call(ops::Dropout{.x = matrix, .key = op.key, .p = op.lora_dropout}).y : matrix;
}

template <class Op, class Multiply>
void forward(Op& op, const Tensor& weight, const Multiply& multiply) {
  const Tensor x = op.x.as_matrix(), y = op.y.as_matrix();
  if (!op.lora_a.defined()) return multiply(y, x, weight.transposed(), Terms{.bias = op.bias});
  const Tensor low_rank = product(multiply, masked(op, x), op.lora_a.transposed(), x.dtype(), op.lora_scale);
  multiply(y, low_rank, op.lora_b.transposed(), Terms{.bias = op.bias});
  multiply(y, x, weight.transposed(), Terms{.accumulate = true});
  if (op.lora_b.wants_grad()) op.low_rank = low_rank;
}

/// With h = s g B: dx = g W + mask(h A), dA = h^T mask(x) and dB = g^T low_rank. Only dx reads `weight`.
template <class Op, class Multiply>
void backward(Op& op, const Tensor& weight, const Multiply& multiply) {
  const Tensor g = op.y.grad.as_matrix();
  const DType dtype = g.dtype(), wide = widened(dtype);
  if (op.bias.wants_grad()) op.bias.grad = sum_to(g, op.bias.shape(), wide);
  if (op.lora_b.wants_grad()) op.lora_b.grad = product(multiply, g.transposed(), op.low_rank, wide);
  if (!op.x.wants_grad() && !op.lora_a.wants_grad()) return;
  if (!op.lora_a.defined()) {
    op.x.grad = product(multiply, g, weight, dtype).reshaped(op.x.shape());
    return;
  }

  const Tensor h = product(multiply, g, op.lora_b, dtype, op.lora_scale);
  if (op.lora_a.wants_grad()) op.lora_a.grad = product(multiply, h.transposed(), masked(op, op.x.as_matrix()), wide);
  if (!op.x.wants_grad()) return;
  const Tensor dx = masked(op, product(multiply, h, op.lora_a, dtype));
  multiply(dx, g, weight, Terms{.accumulate = true});
  op.x.grad = dx.reshaped(op.x.shape());
}

}  // namespace pb::lora
