// How our own GEMM cuts its result into tiles, and in which order blocks take them.
#pragma once

#include <pullback/backends/cuda/kit/path.h>
#include <pullback/core/dtype.h>

namespace pb::cuda::PB_PATH {

inline constexpr int widest_tile = 128, step_depth = 64;

/// The sizes of `batches` products, each of whose sums is cut into `splits` parts (split-K).
struct Extent {
  int rows, cols, depth;
  int splits = 1, batches = 1;
};

/// One part of one tile. It may have no steps, and its sums are then 0.
struct Work {
  int row, col, first_step, end_step, split, batch;
};

/// Tiles go down the columns of a band of rows. The band's part of a stays in L2 if it can, so that b is read once for
/// each band; otherwise the tiles that run at once form a square.
template <int Rows, int Cols>
class Schedule {
 public:
  PB_HOST_DEVICE explicit Schedule(Extent extent)
      : down_((extent.rows + Rows - 1) / Rows),
        across_((extent.cols + Cols - 1) / Cols),
        steps_((extent.depth + step_depth - 1) / step_depth),
        splits_(extent.splits),
        count_(down_ * across_ * splits_ * extent.batches) {
    const unsigned fitting = cached_bytes / (2 * Rows * step_depth) / (steps_ + 1), square = 2048 / Rows + 1;
    const unsigned bands = down_ / ((fitting > square ? fitting : square) + 1) + 1;
    band_ = (down_ + bands - 1) / bands;
  }

  PB_HOST_DEVICE int count() const { return static_cast<int>(count_); }

  __device__ Work operator[](unsigned index) const {
    const unsigned part = index / (down_ * across_), tile = index % (down_ * across_), split = part % splits_;
    const unsigned top = tile / (band_ * across_) * band_, height = ::min(band_, down_ - top),
                   within = tile - top * across_;
    const unsigned share = (steps_ + splits_ - 1) / splits_;
    return {.row = static_cast<int>((top + within % height) * Rows),
            .col = static_cast<int>(within / height * Cols),
            .first_step = static_cast<int>(split * share),
            .end_step = static_cast<int>(::min(split * share + share, steps_)),
            .split = static_cast<int>(split),
            .batch = static_cast<int>(part / splits_)};
  }

 private:
  static constexpr unsigned cached_bytes = 14 << 20;
  unsigned down_, across_, steps_, splits_, count_, band_;
};

/// The number of splits, up to `most`, with which `workers` finish `tiles` tiles of `steps` steps soonest. A part's
/// fp32 result takes about as long to store and to add up as 12 steps do.
PB_HOST_DEVICE inline int best_splits(int tiles, int steps, int workers, int most) {
  const auto time = [&](int splits) {
    return Index{(tiles * splits + workers - 1) / workers} * ((steps + splits - 1) / splits + 12);
  };
  int best = 1;
  for (int splits = 2; splits <= most && splits <= workers; ++splits) best = time(splits) < time(best) ? splits : best;
  return best;
}

}  // namespace pb::cuda::PB_PATH
