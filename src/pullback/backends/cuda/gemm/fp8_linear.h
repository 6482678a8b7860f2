// `stacked_linear` with `fp8`, for fusable layers without dropout.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/backends/linear.h>

namespace pb::cuda {

void fp8_linear(Stream stream, const detail::LinearCall& call);
void fp8_linear_vjp(Stream stream, const detail::LinearCall& call);

}  // namespace pb::cuda
