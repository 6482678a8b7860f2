// Division by a run-time constant as a multiplication (Granlund and Montgomery, 1994).
#pragma once

#include <pullback/core/dtype.h>

#include <bit>

namespace pb::cuda {

/// For dividends below 2^31.
class Divisor {
 public:
  explicit Divisor(Index value)
      : value_(static_cast<unsigned>(value)),
        shift_(std::bit_width(value_ - 1)),
        factor_(static_cast<unsigned>((((std::uint64_t{1} << shift_) - value_) << 32) / value_ + 1)) {}

  /// Divides `rest`, and returns the remainder.
  __device__ int take(int& rest) const {
    const unsigned dividend = rest, quotient = (__umulhi(dividend, factor_) + dividend) >> shift_;
    rest = static_cast<int>(quotient);
    return static_cast<int>(dividend - quotient * value_);
  }

  PB_HOST_DEVICE int value() const { return static_cast<int>(value_); }

 private:
  unsigned value_, shift_, factor_;
};

}  // namespace pb::cuda
