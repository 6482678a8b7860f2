// Threads for CPU kernels.
#pragma once

#include <pullback/core/dtype.h>

#include <algorithm>
#include <functional>

namespace pb::cpu {

/// Elements of light work that are worth handing to another thread.
inline constexpr Index light_grain = 1 << 15;

/// The grain for rows of `cols` elements of light work.
inline Index row_grain(Index cols) { return ceil_div(light_grain, std::max<Index>(cols, 1)); }

void run_chunks(Index count, Index grain, const std::function<void(Index, Index)>& body);

/// Calls `body(begin, end)` on each run of `grain` indices below `count`. The runs do not depend on the number of
/// threads, so neither do sums taken over them in order. An exception from `body` reaches the caller.
template <class Body>
void parallel_for(Index count, Index grain, const Body& body) {
  if (count > grain) {
    run_chunks(count, grain, std::cref(body));
  } else if (count > 0) {
    body(Index{0}, count);
  }
}

}  // namespace pb::cpu
