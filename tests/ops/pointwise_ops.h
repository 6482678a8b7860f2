// A pointwise op as a user writes one. Its GPU kernels are in pointwise_ops.cu.
#pragma once

#include <pullback/pointwise.h>

namespace user {

/// y = a + sigmoid(sharpness gate) (b - a)
struct Blend : pb::Pointwise<Blend> {
  Input a, b, gate;
  double sharpness = 1;
  Output y{};
  PB_OP("blend", a, b, gate, sharpness, y);

  PB_FORMULA value(auto u, auto v, auto g) const { return u + sigmoid(sharpness * g) * (v - u); }
  PB_FORMULA slopes(auto u, auto v, auto g) const {
    const auto share = sigmoid(sharpness * g);
    return std::array{1 - share, share, sharpness * share * (1 - share) * (v - u)};
  }

  static void samples(pb::Samples& s) {
    Pointwise::samples(s);
    s.test("a=3x8 b=3x8 gate=8 sharpness=0.5");
    s.bench("blend", "a=16384x8192 b=16384x8192 gate=16384x8192").with_forward();
  }
};

inline pb::Tensor blend(const pb::Tensor& a, const pb::Tensor& b, const pb::Tensor& gate, pb::Location where = {}) {
  return pb::call(Blend{.a = a, .b = b, .gate = gate}, where).y;
}

}  // namespace user
