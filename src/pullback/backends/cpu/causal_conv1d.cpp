#include <pullback/backends/cpu/logistic.h>
#include <pullback/backends/cpu/offsets.h>
#include <pullback/ops/causal_conv1d.h>

namespace pb::ops {
namespace {

using cpu::logistic;
using cpu::RowArray;
using cpu::rows_of;

template <class T>
class Convolution {
 public:
  explicit Convolution(const CausalConv1d& op)
      : op_(op), taps_(rows_of<T>(op.weight).transpose().colwise().reverse()), seen_(op.x.rows()) {
    const auto add_sequence = [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) seen_[row] = std::min(row - begin + 1, taps_.rows());
    };
    if (op.cu_seqlens.defined()) {
      const std::span<const int> offsets = op.cu_seqlens.row<int>(0);
      for (std::size_t n = 1; n < offsets.size(); ++n) add_sequence(offsets[n - 1], offsets[n]);
    } else {
      for (Index b = 0; b < op.x.size(0); ++b) add_sequence(b * op.x.size(1), (b + 1) * op.x.size(1));
    }
  }

  void forward() const {
    auto y = rows_of<T>(op_.y);
    cpu::parallel_for(y.rows(), cpu::row_grain(4 * y.cols()), [&](Index begin, Index end) {
      RowArray<T> z;
      for (Index row = begin; row < end; ++row) {
        convolve(z, row);
        if (op_.activation == ConvActivation::silu) z *= logistic(z);
        y.row(row) = z;
      }
    });
  }

  /// Each run of rows has its own sums for the parameters, which are then added in order.
  void backward() const {
    const auto x = rows_of<T>(op_.x);
    const auto dy = rows_of<T>(op_.y.grad);
    const Index rows = x.rows(), cols = x.cols(), grain = std::max(cpu::row_grain(4 * cols), ceil_div(rows, 256));
    cpu::Array<T> dz(rows, cols), dbiases = cpu::Array<T>::Zero(ceil_div(rows, grain), cols);
    std::vector<cpu::Array<T>> dtaps(dbiases.rows(), cpu::Array<T>::Zero(taps_.rows(), cols));
    cpu::parallel_for(rows, grain, [&](Index begin, Index end) {
      RowArray<T> z;
      for (Index row = begin; row < end; ++row) {
        if (seen_[row] == 0) continue;
        dz.row(row) = dy.row(row);
        if (op_.activation == ConvActivation::silu) {
          convolve(z, row);
          dz.row(row) *= logistic(z) * (1 + z * logistic(-z));
        }
        dbiases.row(begin / grain) += dz.row(row);
        for (Index back = 0; back < seen_[row]; ++back)
          dtaps[begin / grain].row(back) += dz.row(row) * x.row(row - back);
      }
    });
    if (op_.bias.grad.defined()) rows_of<T>(op_.bias.grad).row(0) = dbiases.colwise().sum();
    if (op_.weight.grad.defined()) {
      for (const cpu::Array<T>& part : dtaps) rows_of<T>(op_.weight.grad) += part.colwise().reverse().transpose();
    }
    if (!op_.x.grad.defined()) return;
    auto dx = rows_of<T>(op_.x.grad);
    cpu::parallel_for(rows, grain, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        for (Index ahead = 0; row + ahead < rows && ahead < seen_[row + ahead]; ++ahead) {
          dx.row(row) += taps_.row(ahead) * dz.row(row + ahead);
        }
      }
    });
  }

 private:
  /// Sets `z` to a row before the activation.
  void convolve(RowArray<T>& z, Index row) const {
    const auto x = rows_of<T>(op_.x);
    z.setZero(x.cols());
    if (op_.bias.defined() && seen_[row] > 0) z = rows_of<T>(op_.bias).row(0);
    for (Index back = 0; back < seen_[row]; ++back) z += taps_.row(back) * x.row(row - back);
  }

  const CausalConv1d& op_;
  cpu::Array<T> taps_;       // row j weighs the token j places back
  std::vector<Index> seen_;  // how many tokens each row sees: 0 for padding
};

}  // namespace

void CausalConv1d::cpu() {
  if (cu_seqlens.defined()) cpu::check_offsets(cu_seqlens, x.size(1));
  if (x.numel() > 0) cpu::with_real(x.dtype(), [&]<class T>() { Convolution<T>(*this).forward(); });
}

void CausalConv1d::cpu_vjp() {
  if (x.numel() > 0) cpu::with_real(x.dtype(), [&]<class T>() { Convolution<T>(*this).backward(); });
}

}  // namespace pb::ops
