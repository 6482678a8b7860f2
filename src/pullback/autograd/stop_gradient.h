#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// y = x, as a constant. y is `held`, so gradcheck keeps it at its base value while it nudges x.
struct StopGradient {
  In<"*S", constant, any_dtype> x;
  Out<"*S", held, view_of<"x">> y{};
  PB_OP("stop_gradient", x, y);

  void forward() {
    if (!y.given()) y = x.detached();
  }

  static void samples(Samples& s) { s.test("S=2x3").exact(); }
};

}  // namespace ops

inline Tensor stop_gradient(const Tensor& x, Location where = {}) { return call(ops::StopGradient{.x = x}, where).y; }

}  // namespace pb
