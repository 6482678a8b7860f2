// How both devices turn weights into NF4 indices.
#pragma once

#include <pullback/ops/nf4.h>

namespace pb::nf4 {

/// The number of midpoints between levels that lie strictly below weight * inverse, where inverse = 1 / absmax.
PB_HOST_DEVICE inline unsigned index_of(float weight, float inverse) {
  constexpr std::array levels = nf4_levels;
  const float unit = weight == 0 ? 0 : weight * inverse;  // in a block of zeros, inverse is infinite
  unsigned index = 0;
  for (std::size_t i = 0; i < 15; ++i) index += (levels[i] + levels[i + 1]) / 2 < unit ? 1 : 0;
  return index;
}

/// The byte for element i, which is even, and the next. Past the `count` elements stands a zero.
template <class T>
PB_HOST_DEVICE std::uint8_t byte_at(const T* weight, Index i, Index count, float inverse) {
  const float second = i + 1 < count ? convert<float>(weight[i + 1]) : 0;
  return static_cast<std::uint8_t>(index_of(convert<float>(weight[i]), inverse) << 4 | index_of(second, inverse));
}

}  // namespace pb::nf4
