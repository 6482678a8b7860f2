#include <pullback/backends/cpu/eigen.h>
#include <pullback/ops/optimizer_step.h>

#include <cmath>
#include <numeric>

namespace pb::ops {
namespace {

/// Elements `begin` to `end` - 1 of a dense tensor.
template <class T>
struct Range {
  Index begin, end;

  auto read(const Tensor& tensor) const {
    return Eigen::Map<const cpu::RowArray<T>>(tensor.data<T>() + begin, end - begin);
  }
  auto write(const Buffer& tensor) const { return Eigen::Map<cpu::RowArray<T>>(tensor.data<T>() + begin, end - begin); }
};

/// Calls `rule(i, range, w, g)` on pieces of each weight or its master, with the clipped gradient g.
template <class Op, class Rule>
void update(Op& op, const Rule& rule) {
  const double norm = op.norm.item();
  const double clip = op.clip_norm > 0 && norm > op.clip_norm ? op.clip_norm / norm : 1;
  cpu::with_real(op.norm.dtype(), [&]<class T>() {
    for (std::size_t i = 0; i < op.weights.size(); ++i) {
      cpu::parallel_for(op.weights[i].numel(), cpu::light_grain, [&](Index begin, Index end) {
        const Range<T> range{begin, end};
        auto w = range.write(op.masters.empty() ? op.weights[i] : op.masters[i]);
        rule(i, range, w, range.read(op.gradients[i]) * T(clip));
        if (!op.masters.empty()) range.write(op.weights[i]) = w;
      });
    }
  });
}

}  // namespace

void GlobalNorm::cpu() {
  cpu::with_real(norm.dtype(), [&]<class T>() {
    double squares = 0;
    for (const Tensor& part : parts) {
      std::vector<double> sums(static_cast<std::size_t>(ceil_div(part.numel(), cpu::light_grain)));
      cpu::parallel_for(part.numel(), cpu::light_grain, [&](Index begin, Index end) {
        sums[begin / cpu::light_grain] = Range<T>{begin, end}.read(part).template cast<double>().square().sum();
      });
      squares = std::accumulate(sums.begin(), sums.end(), squares);
    }
    *norm.data<T>() = static_cast<T>(std::sqrt(squares));
  });
}

void AdamWStep::cpu() {
  if (!std::isfinite(norm.item())) return;
  std::vector<double> t(weights.size(), steps.defined() ? static_cast<double>(++*steps.data<Index>()) : 0);
  for (std::size_t i = 0; i < counts.size(); ++i) t[i] = static_cast<double>(++*Buffer(counts[i]).data<Index>());
  const double rate = lr.item();
  update(*this, [&]<class T>(std::size_t i, Range<T> range, auto& w, const auto& g) {
    const double bias1 = 1 - std::pow(beta1, t[i]), bias2 = 1 - std::pow(beta2, t[i]);
    auto mean = range.write(m[i]), square = range.write(v[i]);
    mean = T(beta1) * mean + T(1 - beta1) * g;
    square = T(beta2) * square + T(1 - beta2) * g.square();
    w -= T(rate * weight_decay) * w + T(rate / bias1) * mean / ((square / T(bias2)).sqrt() + T(eps));
  });
}

void SgdStep::cpu() {
  if (!std::isfinite(norm.item())) return;
  const double rate = lr.item();
  update(*this, [&]<class T>(std::size_t i, Range<T> range, auto& w, const auto& g) {
    if (velocities.empty()) {
      w -= T(rate) * (g + T(weight_decay) * w);
    } else {
      auto u = range.write(velocities[i]);
      u = T(momentum) * u + g + T(weight_decay) * w;
      w -= T(rate) * u;
    }
  });
}

}  // namespace pb::ops
