#include <pullback/ops/detail/checks.h>
#include <pullback/ops/unfold.h>

namespace pb::ops {
Windows::Windows(const Shape& size, const Shape& kernel, const Shape& stride, const Shape& padding,
                 const Shape& dilation) {
  detail::check_image_setting("the size of an image", size, 1);
  detail::check_image_setting("kernel", kernel, 1);
  detail::check_image_setting("stride", stride, 1);
  detail::check_image_setting("padding", padding, 0);
  detail::check_image_setting("dilation", dilation, 1);
  const auto sweep = [&](Index axis) {
    const Index slack = size[axis] + 2 * padding[axis] - (dilation[axis] * (kernel[axis] - 1) + 1);
    require(slack >= 0, "a kernel of ", kernel, " with dilation ", dilation, " does not fit in an image of ", size,
            " with padding ", padding);
    return Sweep{size[axis], kernel[axis], stride[axis], padding[axis], dilation[axis], slack / stride[axis] + 1};
  };
  down = sweep(0);
  across = sweep(-1);
  Shape{down.windows, across.windows}.numel();  // refuses an overflow
}

void Unfold::shapes(Dims& d) const {
  const Windows w = windows();
  d["P"] = Shape{d["C"], w.taps()}.numel();
  d["L"] = w.count();
}

void Unfold::vjp() { x.grad = call(Fold{columns.grad, x.shape().slice(2, 4), kernel, stride, padding, dilation}).y; }

void Unfold::samples(Samples& s) {
  s.test("N=2 C=3 H=5 W=7 kernel=3 padding=1");
  s.test("N=3 C=2 H=9 W=8 kernel=2,3 stride=3,2 padding=0,4 dilation=2,1");
  s.test("N=1 C=1 H=1 W=1 kernel=5 padding=2").exact();
  s.large("N=9 C=17 H=67 W=65 kernel=3 padding=1");
  s.refuses("N=1 C=1 H=4 W=4 kernel=3 dilation=2", "does not fit");
  s.refuses("N=1 C=1 H=4 W=4 kernel=1,1,1", "one number or a pair");
}

void Fold::shapes(Dims& d) const {
  const Windows w = windows();
  require(d["P"] % w.taps() == 0 && d["L"] == w.count(), "columns must have shape [C x ", w.taps(), ", N, ", w.count(),
          "], got ", columns);
  d["C"] = d["P"] / w.taps();
  d["H"] = w.down.size;
  d["W"] = w.across.size;
}

void Fold::samples(Samples& s) {
  s.test("P=18 N=2 L=35 size=5,7 kernel=3 padding=1");
  s.test("P=6 N=3 L=21 size=9,8 kernel=2,3 stride=3,2 padding=0,4 dilation=2,1");
  s.refuses("P=9 N=1 L=5 size=4 kernel=3", "columns must have shape");
}

}  // namespace pb::ops
