// The hidden units of `ttt` with large heads: a formula and the products before it, in one kernel.
#pragma once

#include <pullback/core/settings.h>

#include <pullback/backends/cuda/ttt/ttt_units.cuh>

namespace pb::cuda::fast_weights {

inline bool fuses_hidden_units(DType dtype, Index d, Index dh, Index tokens) {
  return dtype == DType::bf16 && (d == 128 || d == 256) && dh % 64 == 0 && tokens < Index{1} << 30;
}

/// [B, tokens, results dh].
template <KernelPath, class Formula>
Tensor fused_hidden_units(Stream stream, const UnitInputs& in);

}  // namespace pb::cuda::fast_weights
