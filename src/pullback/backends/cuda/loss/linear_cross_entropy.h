// What the paths of `linear_cross_entropy` share.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/settings.h>
#include <pullback/ops/cross_entropy.h>

namespace pb::cuda {

inline Fault bad_linear_target() { return fault("linear_cross_entropy: targets holds {0}, outside [0, {1})"); }

/// Rows are taken in chunks, whose logits share one scratch matrix.
struct LogitChunks {
  static constexpr Index most_scratch = Index{832} << 20;

  /// Chunks are few, even, and in whole tiles where a tile fits.
  LogitChunks(Index all_rows, Index row_bytes, Index tile) {
    const Index fitting = std::max<Index>(most_scratch / row_bytes, 1);
    room = std::min(all_rows, fitting < 256 ? fitting : fitting / tile * tile);
    rows = all_rows > room ? std::min(round_up(ceil_div(all_rows, ceil_div(all_rows, room)), tile), room) : all_rows;
  }

  Index room;  ///< The rows of the scratch. It grows with the batch, so that the longest needs most memory.
  Index rows;  ///< Of a chunk.
};

/// Sets the loss, and those of dx and dweight that are defined. It takes bf16, at least one row, and a width that is a
/// multiple of 8.
template <KernelPath Path>
void linear_cross_entropy(Stream stream, const ops::LinearCrossEntropy& op);

}  // namespace pb::cuda
