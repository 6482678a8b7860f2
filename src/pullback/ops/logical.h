// Logic on conditions, and tests for NaN and infinity. The results are bool, and the operands broadcast.
#pragma once

#include <pullback/core/tensor.h>

namespace pb {

/// An element of any dtype is true unless it is 0.
Tensor logical_and(const Tensor& a, const Tensor& b, Location where = {});
Tensor logical_or(const Tensor& a, const Tensor& b, Location where = {});
Tensor logical_xor(const Tensor& a, const Tensor& b, Location where = {});
Tensor logical_not(const Tensor& x, Location where = {});

Tensor isnan(const Tensor& x, Location where = {});
Tensor isfinite(const Tensor& x, Location where = {});

}  // namespace pb
