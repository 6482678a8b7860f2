// What the shape rules of several ops have in common. Internal.
#pragma once

#include <pullback/core/tensor.h>

#include <cmath>

namespace pb::detail {

inline void check_eps(double eps) {
  require(eps >= 0 && std::isfinite(eps), "eps must be finite and at least 0, got ", eps);
}

/// Where a rotary op has no `positions`, token t takes row t of the tables.
inline void check_table_rows(const Tensor& cos, const Tensor& positions, Index tokens) {
  require(positions.defined() || cos.size(0) >= tokens, "without positions, cos and sin need a row for each of the ",
          tokens, " tokens, got ", cos);
}

}  // namespace pb::detail
