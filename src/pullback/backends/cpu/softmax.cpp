#include <pullback/backends/cpu/exponentials.h>
#include <pullback/ops/softmax.h>

namespace pb::ops {
namespace {

using cpu::rows_of;

/// Calls `f(row of out, row of a, row of b)` for every row, in the tensors' dtype.
template <class F>
void map_rows(const Buffer& out, const Tensor& a, const Tensor& b, const F& f) {
  if (out.numel() == 0) return;
  cpu::with_real(out.dtype(), [&]<class T>() {
    cpu::parallel_for(out.rows(), cpu::row_grain(out.cols()), [&](Index begin, Index end) {
      auto results = rows_of<T>(out);
      const auto first = rows_of<T>(a), second = rows_of<T>(b);
      for (Index r = begin; r < end; ++r) f(results.row(r), first.row(r), second.row(r));
    });
  });
}

}  // namespace

void Softmax::cpu() {
  map_rows(y, x, x, [](auto p, const auto& z, const auto& /*same*/) { p /= cpu::exponentials(p, z, z.maxCoeff()); });
}

void Softmax::cpu_vjp() {
  map_rows(x.grad, y, y.grad, [](auto dx, const auto& p, const auto& g) { dx = p * (g - (g * p).sum() / p.sum()); });
}

void LogSoftmax::cpu() {
  map_rows(y, x, x, [](auto log_p, const auto& z, const auto& /*same*/) {
    const auto top = z.maxCoeff(), total = cpu::exponentials(log_p, z, top);
    log_p = (z - top) - std::log(total);
  });
}

void LogSoftmax::cpu_vjp() {
  map_rows(x.grad, y, y.grad, [](auto dx, const auto& log_p, const auto& g) {
    const auto total = cpu::exponentials(dx, log_p, log_p.maxCoeff());
    dx = g - dx * (g.sum() / total);
  });
}

}  // namespace pb::ops
