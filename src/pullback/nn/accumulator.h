// One gradient from several micro-batches.
#pragma once

#include <pullback/autograd/tape.h>

namespace pb {

/// Builds the loss and the gradient of a mean over `total` items, such as tokens, from the means of its parts. Each
/// part is weighted by its share of the items, so any split gives the result of the one large batch.
class Accumulator {
 public:
  explicit Accumulator(Index total) : total_(total) {}

  /// Runs `tape` backward from `mean_loss`, a mean over `count` of the items.
  void add(Tape& tape, const Tensor& mean_loss, Index count);

  /// Of the parts added so far.
  const Tensor& loss() const { return loss_; }
  const Gradients& gradients() const { return gradients_; }

 private:
  Index total_, added_ = 0;
  Tensor loss_;
  Gradients gradients_;
};

}  // namespace pb
