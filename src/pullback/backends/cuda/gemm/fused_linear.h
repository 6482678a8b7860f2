// The fused path of the linear ops in bf16, for fusable layers.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/backends/linear.h>

namespace pb::cuda {

void fused_linear(Stream stream, const detail::LinearCall& call);
void fused_linear_vjp(Stream stream, const detail::LinearCall& call);

}  // namespace pb::cuda
