#include <pullback/ops/arithmetic.h>
#include <pullback/ops/conv.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {
namespace {

Shape kernel_of(const Conv2d& op) { return op.weight.shape().slice(2, 4); }

Windows windows_of(const Conv2d& op) {
  return {op.x.shape().slice(2, 4), kernel_of(op), op.stride, op.padding, op.dilation};
}

/// One matrix for each group: the first axis is shared out, and the others become the columns.
Tensor grouped(const Tensor& x, Index groups) {
  return reshape(x, {groups, x.size(0) / groups, x.shape().slice(1, x.rank()).numel()});
}

/// [groups, I KH KW, N OH OW]
Tensor columns_of(const Conv2d& op) {
  return grouped(call(Unfold{op.x, kernel_of(op), op.stride, op.padding, op.dilation}).columns, op.groups);
}

}  // namespace

void Conv2d::shapes(Dims& d) const {
  require(groups > 0 && d["C"] % groups == 0 && d["O"] % groups == 0, "groups must be positive and divide the ", d["C"],
          " channels of x and the ", d["O"], " filters of weight, got ", groups);
  require(d["I"] == d["C"] / groups, "weight must have shape [O, C / groups, KH, KW] with C = ", d["C"],
          " (from x: ", x, ") and groups = ", groups, ", got ", weight);
  const Windows w = windows_of(*this);
  d["OH"] = w.down.windows;
  d["OW"] = w.across.windows;
}

void Conv2d::compose() {
  const Windows w = windows_of(*this);
  const Tensor product = call(Matmul{.a = grouped(weight, groups), .b = columns_of(*this)}).y;
  const Tensor images =
      product.reshaped({weight.size(0), x.size(0), w.down.windows, w.across.windows}).transposed(0, 1);
  y = bias.defined() ? images + bias.reshaped({bias.numel(), 1, 1}) : images.dense();
}

void Conv2d::vjp() {
  const Tensor g = grouped(transpose(y.grad, 0, 1), groups);
  if (x.wants_grad()) {
    const Windows w = windows_of(*this);
    const Tensor columns = reshape(call(Matmul{.a = transpose(grouped(weight, groups)), .b = g}).y,
                                   {x.size(1) * w.taps(), x.size(0), w.count()});
    x.grad = call(Fold{columns, x.shape().slice(2, 4), kernel_of(*this), stride, padding, dilation}).y;
  }
  if (weight.wants_grad()) {
    weight.grad = reshape(call(Matmul{.a = g, .b = transpose(columns_of(*this)), .widen = true}).y, weight.shape());
  }
  if (bias.wants_grad()) bias.grad = reshape(sum_to(g, {groups, g.size(1), 1}, widened(g.dtype())), bias.shape());
}

void Conv2d::samples(Samples& s) {
  s.test("N=2 C=3 H=6 W=7 O=4 I=3 KH=3 KW=3 padding=1 +bias");
  s.test("N=3 C=4 H=9 W=8 O=6 I=2 KH=2 KW=3 stride=3,2 padding=0,2 dilation=2,1 groups=2");
  s.test("N=2 C=5 H=4 W=4 O=5 I=1 KH=3 KW=3 stride=2 padding=1 groups=5 +bias");
  s.test("N=1 C=8 H=1 W=1 O=8 I=8 KH=1 KW=1 +bias");
  s.large("N=16 C=32 H=33 W=31 O=48 I=32 KH=3 KW=3 padding=1 +bias");
  s.refuses("N=1 C=3 H=4 W=4 O=2 I=2 KH=1 KW=1", "weight must have shape");
  s.refuses("N=1 C=4 H=4 W=4 O=3 I=2 KH=1 KW=1 groups=2", "groups must");
  s.refuses("N=1 C=1 H=4 W=4 O=1 I=1 KH=1 KW=1 groups=0", "groups must");
  s.refuses("N=1 C=1 H=4 W=2 O=1 I=1 KH=3 KW=3", "does not fit");
  s.refuses("N=1 C=1 H=4 W=4 O=1 I=1 KH=1 KW=1 stride=1,0", "stride must");
  s.refuses("N=1 C=1 H=4 W=4 O=1 I=1 KH=1 KW=1 padding=-1", "padding must");
}

}  // namespace ops

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvOptions& options, Location where) {
  return call(ops::Conv2d{x, weight, bias, options.stride, options.padding, options.dilation, options.groups}, where).y;
}

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, const Conv1dOptions& options, Location where) {
  require(x.rank() == 3 && weight.rank() == 3,
          "conv1d: x must have shape [N, C, L] and weight [O, C / groups, K], got ", x, " and ", weight,
          "\n  called at ", where);
  const ConvOptions one_row{{1, options.stride}, {0, options.padding}, {1, options.dilation}, options.groups};
  try {
    return squeeze(conv2d(unsqueeze(x, 2, where), unsqueeze(weight, 2, where), bias, one_row, where), 2, where);
  } catch (Error& error) {
    error.wrap("conv1d, which takes x and weight as images of one row: ");
    throw;
  }
}

}  // namespace pb
