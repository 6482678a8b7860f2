// Values as integers of the same order, so that one sort of int64 keys serves every dtype.
#pragma once

#include <pullback/core/dtype.h>

#include <limits>

namespace pb::detail {

/// Every NaN gets the greatest key, and both zeros get the same.
template <class Integer, class Real>
PB_HOST_DEVICE Integer sort_key(Real value) {
  static_assert(sizeof(Integer) == sizeof(Real));
  constexpr Integer greatest = std::numeric_limits<Integer>::max();
  if (value != value) return greatest;  // NOLINT(misc-redundant-expression)
  Integer bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits < 0 ? -(bits & greatest) : bits;
}

}  // namespace pb::detail
