// The Newton-Schulz steps of `ttt`, made of ops.
#pragma once

#include <pullback/core/tensor.h>

#include <vector>

namespace pb::cuda::fast_weights {

/// From U [B, rows, cols] in fp32: U / (|U| + eps), and then `steps` steps.
class NewtonSchulz {
 public:
  NewtonSchulz(const Tensor& u, Index steps);

  Tensor result() const { return oriented(iterates_.back()).dense(); }
  /// The gradient of the normalised U, from that of the result.
  Tensor vjp(const Tensor& d_result) const;

 private:
  /// The steps commute with a transpose, and cost less on a wide matrix.
  Tensor oriented(const Tensor& x) const { return tall_ ? x.transposed() : x; }

  bool tall_;
  std::vector<Tensor> iterates_;
};

}  // namespace pb::cuda::fast_weights
