#include <pullback/backends/cpu/exponentials.h>
#include <pullback/backends/cpu/gemm.h>
#include <pullback/ops/cross_entropy.h>

#include <numeric>

namespace pb::ops {
namespace {

using cpu::rows_of;

/// Checks the targets, and collects each row's loss.
class RowLosses {
 public:
  RowLosses(const Tensor& targets, Index classes, const CrossEntropyOptions& options, std::optional<double> cap = {})
      : targets_(targets.data<std::int32_t>()),
        options_(options),
        cap_(cap),
        weights_(options.weight.defined() ? options.weight.to_vector() : std::vector<double>()),
        losses_(targets.numel()) {
    double count = 0;
    for (const Index target : std::span(targets_, losses_.size())) {
      if (target == options.ignore_index) continue;
      require(target >= 0 && target < classes, "targets holds ", target, ", outside [0, ", classes, ")");
      count += weight(target);
    }
    share_ = options.reduction != LossReduction::mean ? 1 : count != 0 ? 1 / count : 0;
  }

  explicit RowLosses(const CrossEntropy& op)
      : RowLosses(op.targets, op.logits.cols(), {op.weight, op.ignore_index, op.reduction, op.label_smoothing}) {}

  /// `logits` holds the rows from `first` on. `dlogits`, if defined, gets the gradient for the loss's `cotangent`, or
  /// for 1. It may be `logits`.
  template <class T>
  void add(Index first, const Tensor& logits, const Buffer& dlogits, const T* cotangent = nullptr) {
    const double smoothing = options_.label_smoothing;
    cpu::RowArray<T> spread(smoothing > 0 ? logits.cols() : 0);  // what smoothing gives each class
    for (Index k = 0; k < spread.size(); ++k)
      spread[k] = static_cast<T>(smoothing * weight(k) / static_cast<double>(logits.cols()));
    const T spread_total = spread.sum(), cap = static_cast<T>(cap_.value_or(1));
    cpu::parallel_for(logits.rows(), cpu::row_grain(4 * logits.cols()), [&](Index begin, Index end) {
      cpu::RowArray<T> e(logits.cols()), capped;
      for (Index r = begin; r < end; ++r) {
        const Index target = targets_[first + r];
        if (target == options_.ignore_index) {
          if (dlogits.defined()) rows_of<T>(dlogits).row(r).setZero();
          continue;
        }
        using Row = Eigen::Map<const cpu::RowArray<T>>;
        const Row raw(logits.row<T>(r).data(), logits.cols());
        if (cap_) capped = (raw / cap).tanh() * cap;
        const Row z(cap_ ? capped.data() : raw.data(), raw.size());
        const T top = z.maxCoeff(), total = cpu::exponentials(e, z, top);
        const auto own = static_cast<T>((1 - smoothing) * weight(target)), mass = own + spread_total;
        losses_[first + r] = mass * std::log(total) + own * (top - z[target]);
        if (smoothing > 0) losses_[first + r] += (spread * (top - z)).sum();
        if (!dlogits.defined()) continue;
        const T g = cotangent ? cotangent[options_.reduction == LossReduction::none ? first + r : 0] : 1;
        const auto factor = static_cast<T>(g * share_);
        const T at_target = e[target] * mass - own * total;
        auto dz = rows_of<T>(dlogits).row(r);
        dz = e * (mass * factor / total);
        dz[target] = at_target * (factor / total);
        if (smoothing > 0) dz -= spread * factor;
        if (cap_) dz *= 1 - (capped / cap).square();
      }
    });
  }

  void write(const Buffer& loss) const {
    const bool each = options_.reduction == LossReduction::none;
    const std::vector<double> values =
        each ? losses_ : std::vector{std::accumulate(losses_.begin(), losses_.end(), 0.0) * share_};
    assign(loss, tensor(values, loss.shape()));
  }

 private:
  double weight(Index target) const { return weights_.empty() ? 1 : weights_[target]; }

  const std::int32_t* targets_;
  CrossEntropyOptions options_;
  std::optional<double> cap_;
  std::vector<double> weights_, losses_;
  double share_;
};

}  // namespace

void CrossEntropy::cpu() {
  RowLosses losses(*this);
  cpu::with_real(logits.dtype(), [&]<class T>() { losses.add<T>(0, logits, {}); });
  losses.write(loss);
}

void CrossEntropy::cpu_vjp() {
  RowLosses losses(*this);
  cpu::with_real(logits.dtype(), [&]<class T>() { losses.add<T>(0, logits, logits.grad, loss.grad.data<T>()); });
}

void LinearCrossEntropy::cpu() {
  constexpr Index scratch_elements = 1 << 25;
  const Index rows = x.rows(), classes = weight.size(0);
  const Index chunk = std::max<Index>(std::min(rows, scratch_elements / classes), 1);
  RowLosses losses(targets, classes, {.ignore_index = ignore_index}, logit_cap);
  if (x.wants_grad()) dx = empty(x.shape(), x.options());
  if (weight.wants_grad()) dweight = zeros(weight.shape(), x.options());
  const Tensor scratch = empty({chunk, classes}, x.options());
  cpu::with_real(x.dtype(), [&]<class T>() {
    for (Index first = 0; first < rows; first += chunk) {
      const Index count = std::min(chunk, rows - first);
      const auto part = [&](const Tensor& all) { return all.reshaped({rows, x.cols()}).narrowed(0, first, count); };
      const Tensor z = scratch.narrowed(0, 0, count);
      cpu::gemm(z, part(x), weight.transposed());
      losses.add<T>(first, z, dx.defined() || dweight.defined() ? z : Tensor());
      if (dx.defined()) cpu::gemm(part(dx), z, weight);
      if (dweight.defined()) cpu::gemm(dweight, z.transposed(), counted_rows(first, count), true);
    }
  });
  losses.write(loss);
}

void LinearCrossEntropy::cpu_vjp() {
  cpu::with_real(loss.grad.dtype(), [&]<class T>() {
    const T g = *loss.grad.data<T>();
    if (x.grad.defined()) rows_of<T>(x.grad) = g * rows_of<T>(dx);
    if (weight.grad.defined()) rows_of<T>(weight.grad) = g * rows_of<T>(dweight);
  });
}

}  // namespace pb::ops
