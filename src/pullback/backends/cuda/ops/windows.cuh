// The gather form of a scatter over windows: a pixel's thread visits the windows that read it, so it needs no atomics.
#pragma once

#include <pullback/ops/unfold.h>

#include <pullback/backends/cuda/launch.cuh>

namespace pb::cuda {

/// The sum of `term(window, tap)` over the taps that cover `pixel`, in the order of the taps.
template <class Term>
__device__ float sum_over_readers(const ops::Windows& w, Index pixel, const Term& term) {
  const Index y = pixel / w.across.size, x = pixel % w.across.size;
  float total = 0;
  for (Index i = 0; i < w.down.taps; ++i) {
    const Index row = w.down.reader(y, i);
    if (row < 0) continue;
    for (Index j = 0; j < w.across.taps; ++j) {
      const Index column = w.across.reader(x, j);
      if (column >= 0) total += term(row * w.across.windows + column, i * w.across.taps + j);
    }
  }
  return total;
}

}  // namespace pb::cuda
