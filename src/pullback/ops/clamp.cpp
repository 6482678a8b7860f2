#include <pullback/ops/clamp.h>
#include <pullback/ops/detail/pointwise_fields.h>

namespace pb {
namespace ops {

void Clamp::shapes(Dims& d) const {
  require(low || high, "low and high are both missing");
  const double least = low.value_or(-HUGE_VAL), most = high.value_or(HUGE_VAL);
  require(least <= most, "low and high must be in order, got ", least, " and ", most);
  if (low) pointwise::check_number(x.dtype(), "low", *low);
  if (high) pointwise::check_number(x.dtype(), "high", *high);
  Pointwise::shapes(d);
}

void Clamp::samples(Samples& s) {
  // Odd eighths, so that no finite difference crosses a bound.
  s.fill([](Draw& d) { d.map("x", [](Index /*i*/, double x) { return std::round(4 * x) / 4 + 0.125; }); });
  s.test("S=3x43 low=-0.5 high=0.75").exact();
  s.test("S=2x16 low=0").exact();
  s.test("S=17 high=0.25").exact();
  s.refuses("S=3", "both missing");
  s.refuses("S=3 low=1 high=0", "in order");
}

}  // namespace ops

Tensor clamp(const Tensor& x, std::optional<double> low, std::optional<double> high, Location where) {
  return call(ops::Clamp{.x = x, .low = low, .high = high}, where).y;
}

}  // namespace pb
