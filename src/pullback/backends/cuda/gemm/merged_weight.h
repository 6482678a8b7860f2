// Stacked weights with their adapters merged in, W' = W + scale B A, as the right operand of a plain GEMM.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/backends/linear.h>

namespace pb::cuda {

/// The layers' W' above one another, bf16 [N, K], summed in fp32 and rounded once. The layers are fusable, dense or
/// NF4, and may lack an adapter. Dropout is ignored.
Tensor merged_weight(Stream stream, std::span<const detail::LinearCall::Layer> layers);

}  // namespace pb::cuda
