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
  RowLosses(const Tensor& targets, Index classes, Index ignore_index)
      : targets_(targets.data<std::int32_t>()), ignore_index_(ignore_index), losses_(targets.numel()) {
    Index count = 0;
    for (const Index target : std::span(targets_, losses_.size())) {
      if (target == ignore_index) continue;
      require(target >= 0 && target < classes, "targets holds ", target, ", outside [0, ", classes, ")");
      ++count;
    }
    share_ = 1 / static_cast<double>(std::max<Index>(count, 1));
  }

  /// `logits` holds the rows from `first` on. `dlogits`, if defined, gets `scale` times the gradient of the mean loss,
  /// and may be `logits`.
  template <class T>
  void add(Index first, const Tensor& logits, const Buffer& dlogits, double scale = 1) {
    const auto factor = static_cast<T>(scale * share_);
    cpu::parallel_for(logits.rows(), cpu::row_grain(4 * logits.cols()), [&](Index begin, Index end) {
      cpu::RowArray<T> e(logits.cols());
      for (Index r = begin; r < end; ++r) {
        const Index target = targets_[first + r];
        if (target == ignore_index_) {
          if (dlogits.defined()) rows_of<T>(dlogits).row(r).setZero();
          continue;
        }
        const Eigen::Map<const cpu::RowArray<T>> z(logits.row<T>(r).data(), logits.cols());
        const T top = z.maxCoeff(), total = cpu::exponentials(e, z, top);
        losses_[first + r] = std::log(total) + (top - z[target]);
        e[target] -= total;
        if (dlogits.defined()) rows_of<T>(dlogits).row(r) = e * (factor / total);
      }
    });
  }

  double mean() const { return std::accumulate(losses_.begin(), losses_.end(), 0.0) * share_; }

 private:
  const std::int32_t* targets_;
  Index ignore_index_;
  std::vector<double> losses_;
  double share_;
};

}  // namespace

void CrossEntropy::cpu() {
  RowLosses losses(targets, logits.cols(), ignore_index);
  cpu::with_real(logits.dtype(), [&]<class T>() {
    losses.add<T>(0, logits, {});
    *loss.data<T>() = static_cast<T>(losses.mean());
  });
}

void CrossEntropy::cpu_vjp() {
  RowLosses losses(targets, logits.cols(), ignore_index);
  cpu::with_real(logits.dtype(), [&]<class T>() { losses.add<T>(0, logits, logits.grad, *loss.grad.data<T>()); });
}

void LinearCrossEntropy::cpu() {
  constexpr Index scratch_elements = 1 << 25;
  const Index rows = x.rows(), classes = weight.size(0);
  const Index chunk = std::max<Index>(std::min(rows, scratch_elements / classes), 1);
  RowLosses losses(targets, classes, ignore_index);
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
    *loss.data<T>() = static_cast<T>(losses.mean());
  });
}

void LinearCrossEntropy::cpu_vjp() {
  cpu::with_real(loss.grad.dtype(), [&]<class T>() {
    const T g = *loss.grad.data<T>();
    if (x.grad.defined()) rows_of<T>(x.grad) = g * rows_of<T>(dx);
    if (weight.grad.defined()) rows_of<T>(weight.grad) = g * rows_of<T>(dweight);
  });
}

}  // namespace pb::ops
