// What the shape rules of several ops have in common. Internal.
#pragma once

#include <pullback/core/tensor.h>

#include <cmath>

namespace pb::detail {

/// `axis_index` for a plain function, whose errors no dispatcher labels.
inline int checked_axis(const char* op, Index axis, int rank, Location where) {
  require(-rank <= axis && axis < rank, op, ": axis ", axis, " is out of range for rank ", rank, "\n  called at ",
          where);
  return axis_index(axis, rank);
}

inline void check_eps(double eps) {
  require(eps >= 0 && std::isfinite(eps), "eps must be finite and at least 0, got ", eps);
}

/// The upper limit keeps every product of two settings within 64 bits.
inline void check_image_setting(const char* name, const Shape& setting, Index least) {
  require(setting.rank() == 1 || setting.rank() == 2, name, " must be one number or a pair, got ", setting);
  for (const Index value : setting) {
    require(value >= least && value <= INT32_MAX, name, " must be from ", least, " to 2^31 - 1, got ", setting);
  }
}

/// Where a rotary op has no `positions`, token t takes row t of the tables.
inline void check_table_rows(const Tensor& cos, const Tensor& positions, Index tokens) {
  require(positions.defined() || cos.size(0) >= tokens, "without positions, cos and sin need a row for each of the ",
          tokens, " tokens, got ", cos);
}

}  // namespace pb::detail
