// Internal.
#pragma once

#include <pullback/core/tensor.h>

namespace pb {

/// Whether x has no gaps or overlaps but is not row-major, as a transposed or channels-last tensor.
inline bool is_permuted(const Tensor& x) {
  Index span = 1;
  for (int axis = 0; axis < x.rank(); ++axis) span += (x.shape()[axis] - 1) * x.strides()[axis];
  return !x.is_dense() && span == x.numel() && !x.overlaps_itself();
}

}  // namespace pb
