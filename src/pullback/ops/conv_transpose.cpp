#include <pullback/ops/arithmetic.h>
#include <pullback/ops/conv.h>
#include <pullback/ops/detail/checks.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {

Shape ConvTranspose2d::output_size() const {
  const Shape image = x.shape().slice(2, 4), kernel = weight.shape().slice(2, 4);
  detail::check_image_setting("the size of an image", image, 1);
  detail::check_image_setting("kernel", kernel, 1);
  detail::check_image_setting("stride", stride, 1);
  detail::check_image_setting("padding", padding, 0);
  detail::check_image_setting("output_padding", output_padding, 0);
  detail::check_image_setting("dilation", dilation, 1);
  Shape size;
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
  const Index filters = Shape{d["M"], groups}.numel();
  require(!bias.defined() || bias.numel() == filters, "bias must have shape [M x groups] = [", filters,
          "] (from weight: ", weight, "), got ", bias);
  const Shape size = output_size();
  d["O"] = filters;
  d["OH"] = size[0];
  d["OW"] = size[1];
}

void ConvTranspose2d::compose() {
  const Shape kernel = weight.shape().slice(2, 4);
  const Index width = x.size(1) / groups, rows = weight.size(1) * kernel.numel(), pixels = x.size(2) * x.size(3);
  const Tensor filters = transpose(reshape(weight, {groups, width, rows}));
  const Tensor inputs = reshape(transpose(x, 0, 1), {groups, width, x.size(0) * pixels});
  const Tensor columns = reshape(matmul(filters, inputs), {groups * rows, x.size(0), pixels});
  const Tensor images = call(Fold{columns, output_size(), kernel, stride, padding, dilation}).y;
  y = bias.defined() ? images + reshape(bias, {bias.numel(), 1, 1}) : images;
}

void ConvTranspose2d::samples(Samples& s) {
  s.test("N=2 C=3 H=4 W=5 M=4 KH=3 KW=3 stride=2 padding=1 output_padding=1 O=4 +bias");
  s.test("N=3 C=4 H=3 W=4 M=3 KH=2 KW=3 stride=3,2 padding=0,2 output_padding=2,0 dilation=2,1 groups=2");
  s.test("N=2 C=5 H=4 W=4 M=1 KH=3 KW=3 groups=5 O=5 +bias");
  s.test("N=1 C=8 H=1 W=1 M=8 KH=4 KW=4");
  s.large("N=16 C=48 H=17 W=15 M=32 KH=4 KW=4 stride=2 padding=1 O=32 +bias");
  s.refuses("N=1 C=3 H=2 W=2 M=1 KH=1 KW=1 groups=2", "groups must");
  s.refuses("N=1 C=2 H=2 W=2 M=3 KH=1 KW=1 groups=2 O=3 +bias", "bias must have shape");
  s.refuses("N=1 C=1 H=2 W=2 M=1 KH=1 KW=1 output_padding=1", "output_padding must");
  s.refuses("N=1 C=1 H=2 W=2 M=1 KH=1 KW=1 padding=1", "leaves nothing");
  s.refuses("N=1 C=1 H=2 W=2 M=1 KH=1 KW=1 stride=0", "stride must");
}

}  // namespace ops

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias, const ConvTransposeOptions& options,
                        Location where) {
  const auto& [stride, padding, output_padding, dilation, groups] = options;
  return call(ops::ConvTranspose2d{x, weight, bias, stride, padding, output_padding, dilation, groups}, where).y;
}

}  // namespace pb
