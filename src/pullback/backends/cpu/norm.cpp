#include <pullback/backends/cpu/logistic.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/norm.h>

namespace pb::ops {
namespace {

using cpu::RowArray;
using cpu::rows_of;

/// Any of the norms. `gate`, `weight` and `bias` may be absent.
struct Norm {
  const Field &x, &gate, &weight, &bias, &y;
  double eps;
  bool centered = false;
  bool averaged = true;  ///< If not, the squares are summed.
  bool zero_centered = false, silu = false;

  template <class Terms>
  auto pooled(const Terms& terms) const {
    return averaged ? terms.mean() : terms.sum();
  }

  /// Sets `unit` to the normalised row, and returns the factor that scaled it.
  template <class T>
  T normalize(RowArray<T>& unit, Index row) const {
    unit = rows_of<T>(x).row(row);
    if (centered) unit -= unit.mean();
    const T scale = 1 / std::sqrt(pooled(unit.square()) + static_cast<T>(eps));
    unit *= scale;
    return scale;
  }

  template <class T>
  RowArray<T> values_or(const Field& parameter, T absent) const {
    if (!parameter.defined()) return RowArray<T>::Constant(x.cols(), absent);
    const Tensor values = parameter.dtype() == x.dtype() ? Tensor(parameter) : parameter.copy(x.options());
    return rows_of<T>(values).row(0);
  }

  template <class T>
  RowArray<T> weights() const {
    RowArray<T> w = values_or<T>(weight, 1);
    if (zero_centered) w += 1;
    return w;
  }

  Tensor dense_gate() const { return gate.defined() ? gate.dense() : Tensor(); }

  void forward() const {
    if (x.numel() == 0) return;
    const Tensor gates = dense_gate();
    cpu::with_real(x.dtype(), [&]<class T>() {
      const RowArray<T> w = weights<T>(), b = values_or<T>(bias, 0);
      auto out = rows_of<T>(Buffer(y));
      cpu::parallel_for(x.rows(), cpu::row_grain(x.cols()), [&](Index begin, Index end) {
        RowArray<T> unit;
        for (Index r = begin; r < end; ++r) {
          normalize(unit, r);
          out.row(r) = unit * w + b;
          if (gate.defined()) out.row(r) *= cpu::logistic(rows_of<T>(gates).row(r));
          if (silu) out.row(r) *= rows_of<T>(gates).row(r);
        }
      });
    });
  }

  /// Each run of rows has its own sums for the parameters, which are then added in order.
  void backward() const {
    if (x.numel() == 0) return;
    const Index grain = std::max(cpu::row_grain(x.cols()), ceil_div(x.rows(), 256));
    const Tensor gates = dense_gate();
    cpu::with_real(x.dtype(), [&]<class T>() {
      const RowArray<T> w = weights<T>();
      cpu::Array<T> dweight = cpu::Array<T>::Zero(ceil_div(x.rows(), grain), x.cols()), dbias = dweight;
      cpu::parallel_for(x.rows(), grain, [&](Index begin, Index end) {
        RowArray<T> g, unit, dunit, slope;
        for (Index r = begin; r < end; ++r) {
          const T scale = normalize(unit, r);
          g = rows_of<T>(y.grad).row(r);
          if (gate.defined()) {
            const auto z = rows_of<T>(gates).row(r);
            g *= cpu::logistic(z);
            slope = cpu::logistic(-z);
            if (silu) slope = 1 + z * slope;
            if (gate.grad.defined()) rows_of<T>(gate.grad).row(r) = g * slope * unit * w;
            if (silu) g *= z;
          }
          if (weight.grad.defined()) dweight.row(begin / grain) += g * unit;
          if (bias.grad.defined()) dbias.row(begin / grain) += g;
          if (!x.grad.defined()) continue;
          dunit = g * w;
          rows_of<T>(x.grad).row(r) = scale * (dunit - (centered ? dunit.mean() : 0) - unit * pooled(dunit * unit));
        }
      });
      if (weight.grad.defined()) rows_of<T>(weight.grad).row(0) = dweight.colwise().sum();
      if (bias.grad.defined()) rows_of<T>(bias.grad).row(0) = dbias.colwise().sum();
    });
  }
};

Tensor in_dtype_of(const Tensor& model, const Tensor& values) {
  return values.dtype() == model.dtype() ? values : values.copy(model.options());
}

}  // namespace

void RmsNorm::cpu() {
  Norm{x, {}, weight, {}, y, eps, false, true, zero_centered}.forward();
  if (!residual.defined() || x.numel() == 0) return;
  const Tensor sum = residual + in_dtype_of(residual, y);
  backend(Device::cpu).copy(y, scale.defined() ? sum * in_dtype_of(residual, scale) : sum);
}

void RmsNorm::cpu_vjp() {
  if (!residual.defined()) return Norm{x, {}, weight, {}, y, eps, false, true, zero_centered}.backward();
  Tensor cotangent = in_dtype_of(residual, y.grad);
  if (scale.defined()) cotangent = cotangent * in_dtype_of(residual, scale);
  if (residual.wants_grad()) residual.grad = cotangent;
  Field normalized;
  normalized.grad = in_dtype_of(x, cotangent);
  Norm{x, {}, weight, {}, normalized, eps, false, true, zero_centered}.backward();
}

void LayerNorm::cpu() { Norm{x, {}, weight, bias, y, eps, true}.forward(); }

void LayerNorm::cpu_vjp() { Norm{x, {}, weight, bias, y, eps, true}.backward(); }

void L2Norm::cpu() { Norm{x, {}, {}, {}, y, eps, false, false}.forward(); }

void L2Norm::cpu_vjp() { Norm{x, {}, {}, {}, y, eps, false, false}.backward(); }

void GatedRmsNorm::cpu() { Norm{x, gate, weight, {}, y, eps, false, true, false, silu}.forward(); }

void GatedRmsNorm::cpu_vjp() { Norm{x, gate, weight, {}, y, eps, false, true, false, silu}.backward(); }

}  // namespace pb::ops
