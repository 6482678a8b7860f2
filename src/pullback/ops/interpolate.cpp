#include <pullback/ops/detail/checks.h>
#include <pullback/ops/interpolate.h>

namespace pb {
namespace ops {

Resampling::Resampling(Index inputs, Index outputs, Interpolation mode, bool align_corners)
    : inputs(inputs), outputs(outputs), scale(inputs), unit(outputs), blends(mode == Interpolation::bilinear) {
  if (align_corners) {
    scale = inputs - 1, unit = std::max<Index>(outputs - 1, 1);
  } else if (blends) {
    scale = 2 * inputs, offset = inputs - outputs, unit = 2 * outputs;
  }
}

void Interpolate::shapes(Dims& d) const {
  detail::check_image_setting("the size of an image", x.shape().slice(2, 4), 1);
  detail::check_image_setting("size", size, 1);
  require(!align_corners || mode == Interpolation::bilinear, "align_corners needs the mode bilinear, got ", mode);
  d["OH"] = size[0];
  d["OW"] = size[-1];
}

void Interpolate::samples(Samples& s) {
  for (const std::string mode : {"", " mode=bilinear", " mode=bilinear align_corners=true"}) {
    s.test("N=2 C=3 H=4 W=5 size=8,10" + mode);
    s.test("N=1 C=2 H=11 W=3 size=4,7" + mode);
    s.test("N=2 C=1 H=1 W=6 size=3,1" + mode);
    s.large("N=5 C=17 H=67 W=130 size=200,97" + mode);
  }
  s.refuses("N=1 C=1 H=2 W=2", "size must");
  s.refuses("N=1 C=1 H=2 W=2 size=0,3", "size must");
  s.refuses("N=1 C=1 H=0 W=2 size=3", "the size of an image");
  s.refuses("N=1 C=1 H=2 W=2 size=3 align_corners=true", "bilinear");
}

}  // namespace ops

Tensor interpolate(const Tensor& x, const Size2d& size, const InterpolateOptions& options, Location where) {
  return call(ops::Interpolate{x, size, options.mode, options.align_corners}, where).y;
}

}  // namespace pb
