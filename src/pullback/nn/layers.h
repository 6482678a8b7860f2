// The standard layers. Weights are drawn in fp32 from this thread's generator, so that one seed gives one model on
// every device and, up to rounding, in every dtype.
#pragma once

#include <pullback/nn/module.h>

namespace pb {

struct LinearOptions {
  bool bias = true;
  /// Weights start normal with this deviation. By default they are uniform in +-inputs^-1/2. The bias starts at 0.
  std::optional<double> deviation;
};

/// y = x weight^T + bias
struct Linear : Module {
  Linear(Index inputs, Index outputs, TensorOptions options = {}, const LinearOptions& layer = {});
  Tensor operator()(const Tensor& x) const;

  Tensor weight;  ///< [outputs, inputs]
  Tensor bias;    ///< [outputs], or undefined.
};

/// y = weight[ids]
struct Embedding : Module {
  Embedding(Index count, Index width, TensorOptions options = {}, double deviation = 1);
  Tensor operator()(const Tensor& ids) const;

  Tensor weight;  ///< [count, width]
};

/// y = x / sqrt(mean(x^2) + eps) * weight, over the last axis.
struct RmsNorm : Module {
  explicit RmsNorm(Index width, TensorOptions options = {}, double eps = 1e-6);
  Tensor operator()(const Tensor& x) const;

  Tensor weight;
  double eps;
};

/// y = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, over the last axis.
struct LayerNorm : Module {
  explicit LayerNorm(Index width, TensorOptions options = {}, double eps = 1e-5);
  Tensor operator()(const Tensor& x) const;

  Tensor weight, bias;
  double eps;
};

}  // namespace pb
