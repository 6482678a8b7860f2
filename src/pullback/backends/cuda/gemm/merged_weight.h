// Stacked weights with their adapters merged in, W' = W + scale B A, as the right operand of a plain GEMM.
#pragma once

#include <pullback/backends/cuda/gemm/fp8.h>
#include <pullback/backends/linear.h>

namespace pb::cuda {

/// The layers' W' above one another, bf16 [N, K], summed in fp32 and rounded once. The layers are fusable, dense or
/// NF4, and may lack an adapter. Dropout is ignored.
Tensor merged_weight(Stream stream, std::span<const detail::LinearCall::Layer> layers);

/// Raises `maxima`, fp32 [maxima_count] and zeros at first, to the largest magnitudes in the layers' W, A and B.
inline constexpr Index maxima_count = 3;
void find_maxima(Stream stream, const Buffer& maxima, std::span<const detail::LinearCall::Layer> layers);

/// `merged_weight` or its transpose, rounded again to e4m3. All rows have one scale, which is that of a bound from
/// `maxima`: max |W| + |scale| rank max |A| max |B|. A larger scale than needed changes only what underflows.
Fp8Matrix merged_fp8_weight(Stream stream, std::span<const detail::LinearCall::Layer> layers, const Tensor& maxima,
                            bool transposed);

}  // namespace pb::cuda
