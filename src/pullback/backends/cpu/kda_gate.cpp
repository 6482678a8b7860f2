#include <pullback/backends/cpu/logistic.h>
#include <pullback/ops/kda_gate.h>

namespace pb::ops {
namespace {

using cpu::logistic;
using cpu::rows_of;

template <class T>
cpu::RowArray<T> softplus(const cpu::RowArray<T>& z) {
  return z.max(0) + (-z.abs()).exp().log1p();
}

/// Calls `f(row, head, r, z)` for rows `begin` to `end` - 1 of x.
template <class T, class F>
void for_each_head(const KdaGate& op, Index begin, Index end, const F& f) {
  const auto xs = rows_of<T>(op.x), biases = rows_of<T>(op.dt_bias);
  const cpu::RowArray<T> rates = rows_of<T>(op.A_log).row(0).exp();
  cpu::RowArray<T> z;
  for (Index row = begin; row < end; ++row) {
    const Index head = row % rates.size();
    z = xs.row(row) + biases.row(head);
    f(row, head, rates[head], z);
  }
}

}  // namespace

void KdaGate::cpu() {
  if (x.numel() == 0) return;
  cpu::with_real(x.dtype(), [&]<class T>() {
    auto out = rows_of<T>(g);
    cpu::parallel_for(x.rows(), cpu::row_grain(4 * x.cols()), [&](Index begin, Index end) {
      for_each_head<T>(*this, begin, end, [&](Index row, Index /*head*/, T r, const cpu::RowArray<T>& z) {
        if (lower_bound) {
          out.row(row) = static_cast<T>(*lower_bound) * logistic(r * z);
        } else {
          out.row(row) = -r * softplus(z);
        }
      });
    });
  });
}

/// Each run of rows has its own sums for the parameters, which are then added in order.
void KdaGate::cpu_vjp() {
  if (x.numel() == 0) return;
  const Index cols = x.cols(), grain = std::max(cpu::row_grain(4 * cols), ceil_div(x.rows(), 256));
  cpu::with_real(x.dtype(), [&]<class T>() {
    const auto cotangents = rows_of<T>(g.grad);
    cpu::Array<T> dlogs = cpu::Array<T>::Zero(ceil_div(x.rows(), grain), A_log.numel());
    cpu::Array<T> dbiases = cpu::Array<T>::Zero(dlogs.rows(), dt_bias.numel());
    cpu::parallel_for(x.rows(), grain, [&](Index begin, Index end) {
      cpu::RowArray<T> dz;
      for_each_head<T>(*this, begin, end, [&](Index row, Index head, T r, const cpu::RowArray<T>& z) {
        const auto dg = cotangents.row(row);
        if (lower_bound) {
          dz = static_cast<T>(*lower_bound) * r * logistic(r * z) * logistic(-r * z) * dg;
          dlogs(begin / grain, head) += (z * dz).sum();
        } else {
          dz = -r * logistic(z) * dg;
          dlogs(begin / grain, head) -= r * (softplus(z) * dg).sum();
        }
        dbiases.row(begin / grain).segment(head * cols, cols) += dz;
        if (x.grad.defined()) rows_of<T>(x.grad).row(row) = dz;
      });
    });
    if (A_log.grad.defined()) rows_of<T>(A_log.grad).row(0) = dlogs.colwise().sum();
    if (dt_bias.grad.defined()) {
      Eigen::Map<cpu::RowArray<T>>(dt_bias.grad.data<T>(), dt_bias.numel()) = dbiases.colwise().sum();
    }
  });
}

}  // namespace pb::ops
