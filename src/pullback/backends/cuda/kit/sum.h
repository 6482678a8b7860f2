// Sums for other kernels' partial results.
#pragma once

#include <pullback/ops/reduce.h>

namespace pb::cuda {

/// y = x, summed as `reduction` says and in a fixed order, over `divisor`. y is dense: fp32, bf16 or int64.
void sum_into(Stream stream, const Buffer& y, const Tensor& x, const ops::Reduction& reduction, Index divisor = 1);

/// Reads x once, as a dense [batches, outer, length, inner], and reduces the first and third axes. `variance` gets the
/// sum of the squared deviations over `divisor`. `mean` is fp32, and may be undefined.
void moments_into(Stream stream, const Buffer& mean, const Buffer& variance, const Tensor& x,
                  const ops::Reduction& reduction, double divisor, Index batches = 1);

/// Room for a kernel to leave an fp32 gradient in parts, which lie along `axes` of `shape`. There is none if the
/// gradient is undefined.
class PartialSums {
 public:
  PartialSums(const Buffer& gradient, const Shape& shape, const Shape& axes = {0});

  float* data() const { return parts_.data<float>(); }
  void add_up(Stream stream) const;

 private:
  Buffer gradient_, parts_;
  Shape axes_;
};

}  // namespace pb::cuda
