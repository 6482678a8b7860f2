// A cuBLASLt product that starts from a matrix other than its result.
#pragma once

#include <pullback/core/tensor.h>

namespace pb::cuda {

/// c = addend + a b + bias, rounded once. The matrices are as in `gemm`, and not empty; c and `addend` are dense, and
/// of one dtype. `bias` may be undefined.
void addend_gemm(Stream stream, const Buffer& c, const Tensor& addend, const Tensor& a, const Tensor& b,
                 const Tensor& bias);

}  // namespace pb::cuda
