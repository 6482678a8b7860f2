#include <pullback/ops/one_hot.h>

namespace pb {
namespace ops {

void OneHot::shapes(Dims& d) const {
  require(classes > 0 && classes <= INT32_MAX, "classes must be from 1 to 2^31 - 1, got ", classes);
  d["K"] = classes;
  d.options.dtype = dtype;
}

void OneHot::samples(Samples& s) {
  s.fill([](Draw& d) { d.integers("ids", 0, 7); });
  s.test("N=3x43 classes=7").exact();
  s.test("N=5 classes=9 dtype=bool").exact();
  s.test("N= classes=7 dtype=int64").exact();
  s.refuses("N=2 classes=0", "classes must");
  s.refuses("N=2 classes=4", "ids holds 4", [](Draw& d) { d.values("ids", {0, 4}); });
  s.refuses("N=2 classes=4", "ids holds -1", [](Draw& d) { d.values("ids", {-1, 0}); });
}

}  // namespace ops

Tensor one_hot(const Tensor& ids, Index classes, DType dtype, Location where) {
  return call(ops::OneHot{.ids = ids, .classes = classes, .dtype = dtype}, where).y;
}

}  // namespace pb
