// Matrix products on the GPU, through cuBLASLt.
#pragma once

#include <pullback/core/tensor.h>

namespace pb::cuda {

struct GemmOptions {
  bool accumulate = false;  ///< Add to c.
  Tensor bias;              ///< Dense [N], of c's dtype, added to every row.
  double scale = 1;         ///< Multiplies a b alone.
  Tensor addend{};          ///< Added in place of c, with one rounding. Both are then dense, and alike.
};

/// c = a b, summed in fp32. a is [..., M, K] and b [..., K, N], both fp32 or both bf16, with any strides and alignment.
/// c is [..., M, N], of their dtype or fp32, and dense; but with at most 3 axes, only its rows need be.
/// The leading axes are equal. Fastest when all rows start on 16-byte boundaries.
void gemm(Stream stream, const Buffer& c, const Tensor& a, const Tensor& b, const GemmOptions& options = {});

}  // namespace pb::cuda
