// The gradients of adapters whose forward pass kept nothing, as when they were merged into their weights.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/backends/linear.h>

namespace pb::cuda {

/// Sets those of `d_lora_a` = (s g B)^T x and `d_lora_b` = g^T (s x A^T) that are wanted, in fp32. x is [M, K], and g
/// [M, N] has the layers' columns side by side; both are bf16 with aligned rows. Dropout is ignored.
void adapter_gradients(Stream stream, std::span<const detail::LinearCall::Layer> layers, const Tensor& x,
                       const Tensor& g);

}  // namespace pb::cuda
