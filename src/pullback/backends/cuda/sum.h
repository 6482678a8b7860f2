// Sums for other kernels' partial results.
#pragma once

#include <pullback/ops/reduce.h>

namespace pb::cuda {

/// y = x, summed as `reduction` says and in a fixed order, over `divisor`. y is dense: fp32, bf16 or int64.
void sum_into(Stream stream, const Buffer& y, const Tensor& x, const ops::Reduction& reduction, Index divisor = 1);

}  // namespace pb::cuda
