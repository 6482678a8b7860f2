// The offsets of packed sequences.
#pragma once

#include <pullback/core/tensor.h>

namespace pb::cpu {

/// Throws unless `cu_seqlens`, which is dense, int32 and not empty, starts at 0, never decreases and stays within
/// `tokens`.
inline void check_offsets(const Tensor& cu_seqlens, Index tokens) {
  const std::span<const int> offsets = cu_seqlens.row<int>(0);
  require(offsets[0] == 0, "cu_seqlens must start at 0, got ", offsets[0]);
  for (std::size_t n = 1; n < offsets.size(); ++n) {
    require(offsets[n] >= offsets[n - 1], "cu_seqlens must never decrease, got ", offsets[n], " after ",
            offsets[n - 1]);
    require(offsets[n] <= tokens, "cu_seqlens holds ", offsets[n], ", but there are only ", tokens, " tokens");
  }
}

}  // namespace pb::cpu
