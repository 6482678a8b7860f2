#include <pullback/backends/cpu/parallel.h>
#include <pullback/backends/rounding.h>

namespace pb::ops {

void FakeQuantize::cpu() {
  const Tensor bounds = largest();
  const detail::Rounder rounder{value};
  cpu::parallel_for(x.numel() == 0 ? 0 : x.rows(), cpu::row_grain(x.cols()), [&](Index begin, Index end) {
    for (Index r = begin; r < end; ++r) {
      const double bound = bounds.data<double>()[value == Rounding::fp8_rows ? r : 0];
      for (Index c = 0; c < x.cols(); ++c) y.row(r)[c] = rounder(x.row(r)[c], bound);
    }
  });
}

}  // namespace pb::ops
