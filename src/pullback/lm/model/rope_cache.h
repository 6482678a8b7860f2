// Rotary tables that all layers of a decoder share, grown on demand.
#pragma once

#include <pullback/lm/model/description.h>
#include <pullback/ops/rope.h>

#include <map>
#include <mutex>

namespace pb::lm {

class RopeCache {
 public:
  explicit RopeCache(Device device) : device_(device) {}
  /// The rows of positions `start` to `start + count` - 1. With no `rope` every angle is 0, so that a layer without
  /// positions runs the same fused kernel as the others. For `LongRope`, the `positions` of packed sequences tell
  /// how long the longest is.
  RopeTables rows(Index start, Index count, Index rotary_size, const std::optional<Rope>& rope,
                  const Tensor& positions = {});

 private:
  struct Tables {
    RopeTables usual, stretched;  ///< The second has the long factors of `LongRope`.
  };

  Device device_;
  std::mutex mutex_;
  std::map<std::pair<Index, Rope>, Tables> tables_;
};

}  // namespace pb::lm
