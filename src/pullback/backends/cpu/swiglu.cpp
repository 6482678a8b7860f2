#include <pullback/backends/cpu/eigen.h>
#include <pullback/ops/swiglu.h>

namespace pb::ops {
namespace {

template <class T>
using Span = Eigen::Map<cpu::RowArray<T>>;
template <class T>
using ConstSpan = Eigen::Map<const cpu::RowArray<T>>;

/// linear + factor cubic a^2, of gelu_tanh.
template <class T>
auto gelu_polynomial(const ConstSpan<T>& a, double factor) {
  constexpr detail::GluForm form = detail::form_of(GluActivation::gelu_tanh);
  return T(form.linear) + T(factor * form.cubic) * a.square().min(T(detail::GluForm::largest_square));
}

/// Calls `f(offset in y, gate, the activation's sigmoid, up)` on short runs of elements, none of which crosses the end
/// of a row.
template <class T, class F>
void for_each_run(const Swiglu& op, const F& f) {
  constexpr Index longest = 1024;
  const Tensor gates = op.as_rows(op.gate), ups = op.as_rows(op.up);
  const Index cols = gates.cols();
  cpu::parallel_for(gates.numel(), cpu::light_grain / 4, [&](Index begin, Index end) {
    alignas(64) std::array<T, longest> scratch;  // or Eigen would round a varying few of them differently
    for (Index offset = begin, count = 0; offset < end; offset += count) {
      const Index row = offset / cols, col = offset % cols;
      count = std::min({longest, cols - col, end - offset});
      const ConstSpan<T> gate(gates.data<T>() + row * gates.stride(0) + col, count);
      Span<T> sigmoid(scratch.data(), count);
      if (op.activation == GluActivation::gelu_tanh) {
        sigmoid = (1 + (-gate * gelu_polynomial(gate, 1)).exp()).inverse();
      } else {
        sigmoid = (1 + (-gate).exp()).inverse();
      }
      f(offset, gate, sigmoid, ConstSpan<T>(ups.data<T>() + row * ups.stride(0) + col, count));
    }
  });
}

}  // namespace

void Swiglu::cpu() {
  cpu::with_real(y.dtype(), [&]<class T>() {
    for_each_run<T>(*this, [&](Index offset, const auto& a, const auto& p, const auto& b) {
      Span<T> out(y.data<T>() + offset, a.size());
      activation == GluActivation::sigmoid ? out = p* b : out = a * p * b;
    });
  });
}

void Swiglu::cpu_vjp() {
  cpu::with_real(gate.dtype(), [&]<class T>() {
    for_each_run<T>(*this, [&](Index offset, const auto& a, const auto& p, const auto& b) {
      const ConstSpan<T> g(y.grad.data<T>() + offset, a.size());
      const auto write = [&](const auto& value, const auto& slope) {
        if (gate.grad.defined()) Span<T>(gate.grad.data<T>() + offset, a.size()) = g * b * slope;
        if (up.grad.defined()) Span<T>(up.grad.data<T>() + offset, a.size()) = g * value;
      };
      switch (activation) {
        case GluActivation::silu: return write(a * p, p * (1 + a * (1 - p)));
        case GluActivation::gelu_tanh: return write(a * p, p + a * (p * (1 - p)) * gelu_polynomial(a, 3));
        case GluActivation::sigmoid: return write(p, p * (1 - p));
      }
    });
  });
}

}  // namespace pb::ops
