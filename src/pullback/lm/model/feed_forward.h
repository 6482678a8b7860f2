// Feed-forward parts: the part of a decoder's layer that works on each token alone.
#pragma once

#include <pullback/lm/block.h>

namespace pb::lm {

/// Maps [B, T, width] to the same shape.
class FeedForward : public Block {
 public:
  virtual ~FeedForward() = default;
  /// `residual` is as in `MixerContext`.
  virtual Tensor operator()(const Tensor& x, Tensor* residual) const = 0;
};

std::shared_ptr<FeedForward> make_feed_forward(const Site& site, const FeedForwardConfig& config);

}  // namespace pb::lm
