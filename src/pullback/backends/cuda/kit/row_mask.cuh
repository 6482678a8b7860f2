// Hiding scores in a warp's 16 rows, with a bit for each of a lane's columns.
#pragma once

#include <pullback/backends/attention_mask.h>

#include <pullback/backends/cuda/kit/sync.cuh>

namespace pb::cuda::PB_PATH {

/// A bit for each of the lane's columns of a tile that lies before column `end`.
__device__ inline unsigned lane_columns_before(int end) {
  const int distance = std::min(std::max(end - lane_index() % 4 * 2, 0), 128);
  return __funnelshift_lc(~0U, 0U, distance / 8 * 2 + std::min(distance % 8, 2));
}

/// Sets scores to -inf, but for those whose bits are set.
template <int Cols>
__device__ __forceinline__ void keep_columns(WarpTile<16, Cols>& scores, const unsigned (&shown)[2]) {
  static_assert(Cols <= 128, "a lane's columns must fit one word");
  scores.for_each([&](float& x, int r, int c) { x = (shown[r] >> c & 1) != 0 ? x : -INFINITY; });
}

/// The columns that a lane's two rows see.
class RowMask {
 public:
  /// For the warp's rows from `first`.
  __device__ RowMask(const AttentionMask& mask, int first)
      : RowMask(mask.seen_by(first + lane_index() / 4), mask.seen_by(first + lane_index() / 4 + 8)) {}
  __device__ RowMask(TokenRange top, TokenRange bottom) : seen_{top, bottom} {}

  /// Sets the hidden scores to -inf, in a tile that starts at `column`.
  template <int Cols>
  __device__ __forceinline__ void hide(WarpTile<16, Cols>& scores, int column) const {
    const TokenRange tile{column, column + Cols};
    if (__all_sync(~0U, seen_[0].contains(tile) && seen_[1].contains(tile))) return;
    const auto within = [&](TokenRange seen) {
      return lane_columns_before(seen.end - column) & ~lane_columns_before(seen.begin - column);
    };
    keep_columns(scores, {within(seen_[0]), within(seen_[1])});
  }

 private:
  TokenRange seen_[2];
};

}  // namespace pb::cuda::PB_PATH
