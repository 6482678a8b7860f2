// The step that softmax and the losses share.
#pragma once

#include <pullback/backends/cpu/eigen.h>

#include <cmath>
#include <limits>

namespace pb::cpu {

/// Sets the row `out` to exp(z - shift), and returns its sum. `out` may be `z`. What is too small to count (1e-31 in
/// fp32) becomes exactly 0: Eigen's exp never returns 0, and subnormal numbers slow down every product they enter.
template <class Out, class In, class T>
T exponentials(Out&& out, const In& z, T shift) {
  constexpr T negligible = std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon();
  out = (z - shift).max(std::log(negligible) - 1).exp();
  for (T& value : std::span(out.data(), out.size())) value = value < negligible ? 0 : value;
  return out.sum();
}

}  // namespace pb::cpu
