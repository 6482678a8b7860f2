// Limiting values to a range.
#pragma once

#include <pullback/ops/pointwise.h>

#include <cmath>

namespace pb {
namespace ops {

/// y = min(max(x, low), high), and NaN stays NaN. The gradient passes wherever y = x, so on the bounds too.
struct Clamp : Pointwise<Clamp> {
  In<"*S", any_dtype, strided, saved, own_grad> x;
  std::optional<double> low{}, high{};
  Out<"*S", strided, saved> y{};
  PB_OP("clamp", x, low, high, y);

  PB_FORMULA value(auto in) const { return clamp(in, low.value_or(-HUGE_VAL), high.value_or(HUGE_VAL)); }
  PB_FORMULA slopes(auto in, auto out) const { return out == in; }
  void shapes(Dims& d) const;
  static void samples(Samples& s);
};

}  // namespace ops

/// Either bound may be left out, as in `clamp(x, 0)` and `clamp(x, {}, 1)`. Those of an integer tensor must be whole.
Tensor clamp(const Tensor& x, std::optional<double> low, std::optional<double> high = {}, Location where = {});

}  // namespace pb
