// The fused path of the linear ops in bf16, for fusable layers.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/backends/linear.h>
#include <pullback/ops/qkv_rope.h>

namespace pb::cuda {

void fused_linear(Stream stream, const detail::LinearCall& call);
void fused_linear_vjp(Stream stream, const detail::LinearCall& call);
/// Sets q, k and v of `op`, whose `projection()` is `call`.
void fused_qkv_rope(Stream stream, const detail::LinearCall& call, const ops::QkvRope& op);

}  // namespace pb::cuda
