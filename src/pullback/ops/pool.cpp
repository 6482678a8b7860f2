#include <pullback/ops/pool.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/view.h>

namespace pb {
namespace ops {
namespace {

template <class Pool>
Windows windows_of(const Pool& op) {
  return {op.x.shape().slice(2, 4), op.kernel, op.stride.rank() == 0 ? op.kernel : op.stride, op.padding, {1}};
}

template <class Pool>
void set_sizes(const Pool& op, Dims& d) {
  const Windows w = windows_of(op);
  // So every window holds a pixel.
  require(2 * w.down.padding <= w.down.taps && 2 * w.across.padding <= w.across.taps,
          "padding must be at most half of the kernel, ", op.kernel, "; got ", op.padding);
  d["OH"] = w.down.windows;
  d["OW"] = w.across.windows;
}

void pool_samples(Samples& s) {
  s.test("N=2 C=3 H=6 W=7 kernel=2");
  s.test("N=2 C=2 H=7 W=9 kernel=3 stride=2 padding=1");
  s.test("N=1 C=5 H=8 W=9 kernel=2,4 stride=3,1 padding=1,2");
  s.test("N=2 C=1 H=5 W=5 kernel=3 stride=1", [](Draw& d) { d.integers("x", -2, 2); });
  s.large("N=9 C=33 H=67 W=65 kernel=3 stride=2 padding=1");
  s.refuses("N=1 C=1 H=4 W=4 kernel=5", "does not fit");
  s.refuses("N=1 C=1 H=4 W=4 kernel=0", "kernel must");
  s.refuses("N=1 C=1 H=4 W=4 kernel=3 padding=2", "at most half");
}

}  // namespace

Windows MaxPool2d::windows() const { return windows_of(*this); }

void MaxPool2d::shapes(Dims& d) const { set_sizes(*this, d); }

void MaxPool2d::samples(Samples& s) { pool_samples(s); }

Windows AvgPool2d::windows() const { return windows_of(*this); }

void AvgPool2d::shapes(Dims& d) const { set_sizes(*this, d); }

void AvgPool2d::compose() {
  const Windows w = windows_of(*this);
  const Tensor planes = reshape(x, {x.size(0) * x.size(1), 1, x.size(2), x.size(3)});
  const Tensor columns = call(Unfold{planes, kernel, {w.down.stride, w.across.stride}, padding}).columns;
  y = reshape(mean(columns, 0), {x.size(0), x.size(1), w.down.windows, w.across.windows});
}

void AvgPool2d::samples(Samples& s) { pool_samples(s); }

}  // namespace ops

Tensor max_pool2d(const Tensor& x, const Size2d& kernel, const PoolOptions& options, Location where) {
  return call(ops::MaxPool2d{x, kernel, options.stride, options.padding}, where).y;
}

Tensor avg_pool2d(const Tensor& x, const Size2d& kernel, const PoolOptions& options, Location where) {
  return call(ops::AvgPool2d{x, kernel, options.stride, options.padding}, where).y;
}

}  // namespace pb
