// The arithmetic of `fake_quantize`, for both devices.
#pragma once

#include <pullback/ops/fake_quantize.h>

#include <cmath>

namespace pb::detail {

struct Rounder {
  Rounding rounding;

  /// `largest` is the largest magnitude that shares x's scale.
  template <class T>
  PB_HOST_DEVICE T operator()(T x, T largest) const {
    if (rounding == Rounding::none) return x;
    const float narrow = convert<BFloat16>(x);
    return rounding == Rounding::bf16 ? narrow : to_e4m3(narrow, convert<BFloat16>(largest));
  }

 private:
  /// e4m3 has 4 significant bits, its largest value is 448 = 0.875 * 2^9, and its subnormals are multiples of 2^-9.
  PB_HOST_DEVICE static float to_e4m3(float x, float largest) {
    if (!std::isfinite(largest)) return NAN;
    int top = 0, own = 0;
    const float fraction = frexpf(largest, &top);
    frexpf(x, &own);
    const int scale = top - 9 + (fraction > 0.875F ? 1 : 0), step = own - 4 > scale - 9 ? own - 4 : scale - 9;
    return ldexpf(rintf(ldexpf(x, -step)), step);
  }
};

}  // namespace pb::detail
