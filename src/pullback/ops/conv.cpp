#include <pullback/ops/arithmetic.h>
#include <pullback/ops/conv.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/detail/checks.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {
namespace {

Shape kernel_of(const Conv2d& op) { return op.weight.shape().slice(2, 4); }

/// One matrix for each group: the first axis is shared out, and the others become the columns.
Tensor grouped(const Tensor& x, Index groups) {
  return reshape(x, {groups, x.size(0) / groups, x.shape().slice(1, x.rank()).numel()});
}

/// [groups, I KH KW, N OH OW]
Tensor columns_of(const Conv2d& op) {
  return grouped(call(Unfold{op.x, kernel_of(op), op.stride, op.padding, op.dilation}).columns, op.groups);
}

/// Images of y's shape, as [groups, O / groups, N OH OW].
Tensor rows_of(const Conv2d& op, const Tensor& images) { return grouped(transpose(images, 0, 1), op.groups); }

/// y without the bias, as a view whose channels are outermost in memory.
Tensor filtered(const Conv2d& op, const Tensor& columns) {
  const Windows w = op.windows();
  const Tensor rows = call(Matmul{.a = grouped(op.weight, op.groups), .b = columns}).y;
  return transpose(reshape(rows, {op.weight.size(0), op.x.size(0), w.down.windows, w.across.windows}), 0, 1);
}

Tensor x_gradient(const Conv2d& op, const Tensor& rows) {
  const Windows w = op.windows();
  const Tensor columns = reshape(call(Matmul{.a = transpose(grouped(op.weight, op.groups)), .b = rows}).y,
                                 {op.x.size(1) * w.taps(), op.x.size(0), w.count()});
  return call(Fold{columns, op.x.shape().slice(2, 4), kernel_of(op), op.stride, op.padding, op.dilation}).y;
}

Tensor weight_gradient(const Conv2d& op, const Tensor& rows, const Tensor& columns) {
  return reshape(call(Matmul{.a = rows, .b = transpose(columns), .widen = true}).y, op.weight.shape());
}

/// The result is dense.
Tensor with_bias(const Tensor& images, const Tensor& bias) {
  const Tensor dense = images.is_dense() ? images : clone(images);
  return bias.defined() ? dense + reshape(bias, {bias.numel(), 1, 1}) : dense;
}

}  // namespace

void Conv2d::shapes(Dims& d) const {
  require(groups > 0 && d["C"] % groups == 0 && d["O"] % groups == 0, "groups must be positive and divide the ", d["C"],
          " channels of x and the ", d["O"], " filters of weight, got ", groups);
  require(d["I"] == d["C"] / groups, "weight must have shape [O, C / groups, KH, KW] with C = ", d["C"],
          " (from x: ", x, ") and groups = ", groups, ", got ", weight);
  const Windows w = windows();
  d["OH"] = w.down.windows;
  d["OW"] = w.across.windows;
}

void Conv2d::compose() { y = with_bias(filtered(*this, columns_of(*this)), bias); }

void Conv2d::vjp() {
  const Tensor g = rows_of(*this, y.grad);
  if (x.wants_grad()) x.grad = x_gradient(*this, g);
  if (weight.wants_grad()) weight.grad = weight_gradient(*this, g, columns_of(*this));
  if (bias.wants_grad()) bias.grad = reshape(sum_to(g, {groups, g.size(1), 1}, widened(g.dtype())), bias.shape());
}

void Conv2d::samples(Samples& s) {
  s.test("N=2 C=3 H=6 W=7 O=4 I=3 KH=3 KW=3 padding=1 +bias");
  s.test("N=3 C=4 H=9 W=8 O=6 I=2 KH=2 KW=3 stride=3,2 padding=0,2 dilation=2,1 groups=2");
  s.test("N=2 C=5 H=4 W=4 O=5 I=1 KH=3 KW=3 stride=2 padding=1 groups=5 +bias");
  s.test("N=1 C=8 H=1 W=1 O=8 I=8 KH=1 KW=1 +bias");
  // The GPU's implicit GEMM: each width of tile, groups, and pixels that no tap reads.
  s.test("N=2 C=8 H=9 W=8 O=16 I=8 KH=3 KW=3 padding=1 +bias");
  s.test("N=1 C=16 H=5 W=6 O=72 I=16 KH=3 KW=3 stride=2 padding=1");
  s.test("N=1 C=136 H=3 W=4 O=136 I=136 KH=1 KW=1 stride=2");
  s.test("N=2 C=16 H=9 W=11 O=32 I=8 KH=2 KW=3 stride=3,2 padding=0,2 dilation=2,2 groups=2 +bias");
  // Channels that do not fill packs: in blocks along both axes, along one, and along none.
  s.test("N=2 C=3 H=12 W=13 O=8 I=3 KH=7 KW=7 stride=2 padding=3 +bias");
  s.test("N=1 C=3 H=9 W=14 O=8 I=3 KH=4 KW=4 stride=4,3 dilation=1,2");
  s.test("N=1 C=1 H=40 W=48 O=8 I=1 KH=3 KW=3 padding=1");  // enough windows to split the weight's gradient
  // Depthwise: 7, 3 and single taps at a time.
  s.test("N=2 C=8 H=6 W=11 O=8 I=1 KH=7 KW=7 padding=3 groups=8 +bias");
  s.test("N=1 C=136 H=3 W=4 O=136 I=1 KH=2 KW=6 padding=1 groups=136");
  s.test("N=2 C=16 H=7 W=19 O=16 I=1 KH=3 KW=5 stride=2 padding=1,2 dilation=2,1 groups=16 +bias");
  s.large("N=24 C=128 H=30 W=29 O=256 I=128 KH=3 KW=3 stride=2 padding=1");
  s.large("N=8 C=3 H=130 W=127 O=64 I=3 KH=7 KW=7 stride=2 padding=3");
  s.large("N=16 C=96 H=30 W=29 O=96 I=1 KH=7 KW=7 padding=3 groups=96 +bias");
  s.large("N=16 C=32 H=33 W=31 O=48 I=32 KH=3 KW=3 padding=1 +bias");
  s.refuses("N=1 C=3 H=4 W=4 O=2 I=2 KH=1 KW=1", "weight must have shape");
  s.refuses("N=1 C=4 H=4 W=4 O=3 I=2 KH=1 KW=1 groups=2", "groups must");
  s.refuses("N=1 C=1 H=4 W=4 O=1 I=1 KH=1 KW=1 groups=0", "groups must");
  s.refuses("N=1 C=1 H=4 W=2 O=1 I=1 KH=3 KW=3", "does not fit");
  s.refuses("N=1 C=1 H=4 W=4 O=1 I=1 KH=1 KW=1 stride=1,0", "stride must");
  s.refuses("N=1 C=1 H=4 W=4 O=1 I=1 KH=1 KW=1 padding=-1", "padding must");
  // Layers of ResNet and of ConvNeXt-T.
  s.bench("conv_stem", "N=256 C=3 H=224 W=224 O=64 I=3 KH=7 KW=7 stride=2 padding=3");
  s.bench("conv_3x3_c64", "N=256 C=64 H=56 W=56 O=64 I=64 KH=3 KW=3 padding=1");
  s.bench("conv_3x3_c256", "N=256 C=256 H=14 W=14 O=256 I=256 KH=3 KW=3 padding=1");
  s.bench("conv_strided", "N=256 C=128 H=28 W=28 O=256 I=128 KH=3 KW=3 stride=2 padding=1");
  s.bench("conv_1x1", "N=256 C=1024 H=14 W=14 O=256 I=1024 KH=1 KW=1");
  s.bench("conv_patch4", "N=128 C=3 H=224 W=224 O=96 I=3 KH=4 KW=4 stride=4 +bias");
  s.bench("conv_patch2", "N=128 C=192 H=28 W=28 O=384 I=192 KH=2 KW=2 stride=2 +bias");
  s.bench("conv_depthwise", "N=128 C=96 H=56 W=56 O=96 I=1 KH=7 KW=7 padding=3 groups=96 +bias");
}

Shape ConvTranspose2d::output_shape() const {
  const Shape image = x.shape().slice(2, 4), kernel = weight.shape().slice(2, 4);
  detail::check_image_setting("the size of an image", image, 1);
  detail::check_image_setting("kernel", kernel, 1);
  detail::check_image_setting("stride", stride, 1);
  detail::check_image_setting("padding", padding, 0);
  detail::check_image_setting("output_padding", output_padding, 0);
  detail::check_image_setting("dilation", dilation, 1);
  Shape size{x.size(0), Shape{weight.size(1), groups}.numel()};
  for (const Index axis : {0, -1}) {
    require(output_padding[axis] < stride[axis], "output_padding must be less than the stride, ", stride, "; got ",
            output_padding);
    size.push_back((image[axis] - 1) * stride[axis] - 2 * padding[axis] + dilation[axis] * (kernel[axis] - 1) +
                   output_padding[axis] + 1);
    require(size[-1] > 0, "a padding of ", padding, " leaves nothing of the output for x: ", x);
  }
  return size;
}

void ConvTranspose2d::shapes(Dims& d) const {
  require(groups > 0 && d["C"] % groups == 0, "groups must be positive and divide the ", d["C"], " channels of x, got ",
          groups);
  const Shape size = output_shape();
  require(!bias.defined() || bias.numel() == size[1], "bias must have shape [M x groups] = [", size[1],
          "] (from weight: ", weight, "), got ", bias);
  d["O"] = size[1];
  d["OH"] = size[2];
  d["OW"] = size[3];
}

void ConvTranspose2d::compose() {
  const Conv2d conv = adjoint(Tensor::placeholder(output_shape(), x.options()));
  y = with_bias(x_gradient(conv, rows_of(conv, x)), bias);
}

void ConvTranspose2d::vjp() {
  const Conv2d conv = adjoint(y.grad);
  const Tensor columns = x.wants_grad() || weight.wants_grad() ? columns_of(conv) : Tensor();
  if (x.wants_grad()) x.grad = filtered(conv, columns);
  if (weight.wants_grad()) weight.grad = weight_gradient(conv, rows_of(conv, x), columns);
  if (bias.wants_grad()) bias.grad = sum(sum_to(y.grad, {y.size(0), y.size(1), 1, 1}, widened(y.dtype())), {0, 2, 3});
}

void ConvTranspose2d::samples(Samples& s) {
  s.test("N=2 C=3 H=4 W=5 M=4 KH=3 KW=3 stride=2 padding=1 output_padding=1 O=4 +bias");
  s.test("N=3 C=4 H=3 W=4 M=3 KH=2 KW=3 stride=3,2 padding=0,2 output_padding=2,0 dilation=2,1 groups=2");
  s.test("N=2 C=5 H=4 W=4 M=1 KH=3 KW=3 groups=5 O=5 +bias");
  s.test("N=1 C=8 H=1 W=1 M=8 KH=4 KW=4");
  s.test(
      "N=2 C=4 H=5 W=6 M=3 KH=2 KW=1 stride=3,2 output_padding=2,1 groups=2 O=6 +bias");  // pixels that no tap reaches
  // The GPU's kernels: the implicit GEMM, the same in blocks, and the depthwise one.
  s.test("N=2 C=16 H=4 W=5 M=8 KH=4 KW=1 stride=2 padding=1,0 output_padding=1 groups=2 O=16 +bias");
  s.test("N=2 C=8 H=4 W=5 M=3 KH=3 KW=3 stride=2,4 padding=1 output_padding=1 O=3 +bias");
  s.test("N=2 C=8 H=4 W=9 M=1 KH=3 KW=6 stride=2 padding=1 groups=8 O=8 +bias");
  s.large("N=16 C=48 H=17 W=15 M=32 KH=4 KW=4 stride=2 padding=1 O=32 +bias");
  s.refuses("N=1 C=3 H=2 W=2 M=1 KH=1 KW=1 groups=2", "groups must");
  s.refuses("N=1 C=2 H=2 W=2 M=3 KH=1 KW=1 groups=2 O=3 +bias", "bias must have shape");
  s.refuses("N=1 C=1 H=2 W=2 M=1 KH=1 KW=1 output_padding=1", "output_padding must");
  s.refuses("N=1 C=1 H=2 W=2 M=1 KH=1 KW=1 padding=1", "leaves nothing");
  s.refuses("N=1 C=1 H=2 W=2 M=1 KH=1 KW=1 stride=0", "stride must");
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

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvTransposeOptions& options,
                        Location where) {
  const auto& [stride, padding, output_padding, dilation, groups] = options;
  return call(ops::ConvTranspose2d{x, weight, bias, stride, padding, output_padding, dilation, groups}, where).y;
}

}  // namespace pb
