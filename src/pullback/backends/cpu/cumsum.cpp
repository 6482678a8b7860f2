#include <pullback/backends/cpu/eigen.h>
#include <pullback/ops/cumsum.h>
#include <pullback/ops/reduce.h>

namespace pb::ops {

void Cumsum::cpu() {
  const Reduction r(x.shape(), {axis});
  const Tensor terms = x.dtype() == y.dtype() ? x : x.copy(y.options());
  with_type<double, std::int64_t>(y.dtype(), [&]<class T>() {
    const Eigen::Map<const cpu::Array<T>> in(terms.data<T>(), r.outer * r.length, r.inner);
    Eigen::Map<cpu::Array<T>> out(y.data<T>(), r.outer * r.length, r.inner);
    const Index step = reverse ? -1 : 1;
    cpu::parallel_for(y.numel() > 0 ? r.outer : 0, cpu::row_grain(r.length * r.inner), [&](Index begin, Index end) {
      for (Index line = begin; line < end; ++line) {
        Index row = line * r.length + (reverse ? r.length - 1 : 0);
        out.row(row) = in.row(row);
        for (Index i = 1; i < r.length; ++i, row += step) out.row(row + step) = out.row(row) + in.row(row + step);
      }
    });
  });
}

}  // namespace pb::ops
