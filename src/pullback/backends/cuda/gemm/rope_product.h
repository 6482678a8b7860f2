// The GEMM that projects to queries, keys and values, with RoPE as its epilogue.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/settings.h>
#include <pullback/ops/qkv_rope.h>

namespace pb::cuda {

/// Weights that are read where they lie have a multiple of this many rows.
inline constexpr Index rope_weight_rows = 128;

/// Sets q, k and v of `op`, to which its kernels apply, from a W^T + bias. W is one matrix, or up to three above one
/// another. `bias` may be undefined. All are bf16, with rows that start on 16-byte boundaries and hold a multiple of 8
/// elements.
template <KernelPath Path>
void rope_product(Stream stream, const ops::QkvRope& op, const Tensor& a, std::span<const Tensor> w,
                  const Tensor& bias);

}  // namespace pb::cuda
