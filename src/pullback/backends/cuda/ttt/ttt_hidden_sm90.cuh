// The hidden units of `ttt` with large heads: a formula and the products before it, in one kernel.
#pragma once

#include <pullback/backends/cuda/ttt/ttt_units.cuh>

namespace pb::cuda::sm90 {

/// bf16, with d = 128 or 256 and dh a multiple of 64.
bool hidden_units_take(DType dtype, Index d, Index dh, Index tokens);

/// [B, tokens, results dh].
template <class Formula>
Tensor hidden_units(Stream stream, const cuda::fast_weights::UnitInputs& in);

}  // namespace pb::cuda::sm90
