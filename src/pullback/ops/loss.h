// Losses that compare two tensors element by element. The shapes must be equal: broadcasting [N, 1] against [N] would
// quietly compare every pair.
#pragma once

#include <pullback/ops/pointwise.h>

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

/// y = e^2 / 2 where the error e = |predictions - targets| is below delta, and delta (e - delta / 2) elsewhere
/// (Huber, 1964). `huber_loss` is its mean.
struct Huber : Pointwise<Huber> {
  In<"*S", strided, saved, own_grad> predictions, targets;
  double delta = 1;
  Output y{};
  PB_OP("huber", predictions, targets, delta, y);

  PB_FORMULA value(auto p, auto t) const {
    const auto e = abs(p - t);
    return where(e < delta, e * e * 0.5, delta * (e - delta / 2));
  }
  PB_FORMULA slopes(auto p, auto t) const {
    const auto slope = clamp(p - t, -delta, delta);
    return std::array{slope, -slope};
  }
  void shapes(Dims& /*d*/) const { require(delta > 0, "delta must be positive, got ", delta); }
  static void samples(Samples& s);
};

/// y = targets (log(targets) - log_probs), the terms of the Kullback-Leibler divergence KL(targets || exp(log_probs)).
/// Where a target is 0, so are y and both gradients. `kl_div_loss` sums the last axis and averages over the others.
struct KlDiv : Pointwise<KlDiv> {
  In<"*S", strided, saved, own_grad> log_probs, targets;
  Output y{};
  PB_OP("kl_div", log_probs, targets, y);

  static PB_FORMULA value(auto q, auto t) { return where(t == 0, 0, t * (log(t) - q)); }
  static PB_FORMULA slopes(auto q, auto t) {
    return std::array{-t, where(t == 0, 0, log(where(t == 0, 1, t)) + 1 - q)};
  }
  static void samples(Samples& s);
};

}  // namespace ops

/// The dtypes may differ, and the targets may be integers or booleans. The loss is at least fp32.
Tensor mse_loss(const Tensor& predictions, const Tensor& targets, Location where = {});
Tensor bce_with_logits(const Tensor& logits, const Tensor& targets, Location where = {});
Tensor huber_loss(const Tensor& predictions, const Tensor& targets, double delta = 1, Location where = {});
Tensor kl_div_loss(const Tensor& log_probs, const Tensor& targets, Location where = {});

/// The terms of those two losses, element by element.
Tensor huber(const Tensor& predictions, const Tensor& targets, double delta = 1, Location where = {});
Tensor kl_div(const Tensor& log_probs, const Tensor& targets, Location where = {});

}  // namespace pb
