// Matrix products on the CPU.
#pragma once

#include <pullback/core/tensor.h>

namespace pb::cpu {

/// c = a b, or c += a b, threaded. a is [..., M, K] and b [..., K, N], with any strides; c is dense [..., M, N].
/// The leading axes are equal, and all three are fp32 or all fp64.
void gemm(const Buffer& c, const Tensor& a, const Tensor& b, bool accumulate = false);

}  // namespace pb::cpu
