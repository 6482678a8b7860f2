// Losses that compare two tensors element by element. The shapes must be equal: broadcasting [N, 1] against [N] would
// quietly compare every pair.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// loss = mean((predictions - targets)^2)
struct MseLoss {
  In<"*S"> predictions, targets;
  Out<"", wide> loss{};
  PB_OP("mse_loss", predictions, targets, loss);

  void compose();
  static void samples(Samples& s);
};

/// loss = -mean(t log(p) + (1 - t) log(1 - p)), with p = sigmoid(logits) and targets t from 0 to 1. It is computed as
/// mean(t softplus(-logits) + (1 - t) softplus(logits)), in which nothing overflows or cancels.
struct BceWithLogits {
  In<"*S"> logits, targets;
  Out<"", wide> loss{};
  PB_OP("bce_with_logits", logits, targets, loss);

  void compose();
  static void samples(Samples& s);
};

}  // namespace ops

/// The dtypes may differ, and the targets may be integers or booleans. The loss is at least fp32.
Tensor mse_loss(const Tensor& predictions, const Tensor& targets, Location where = {});
Tensor bce_with_logits(const Tensor& logits, const Tensor& targets, Location where = {});

}  // namespace pb
