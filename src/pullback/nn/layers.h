// The standard layers. Weights are drawn in fp32 from this thread's generator, so that one seed gives one model on
// every device and, up to rounding, in every dtype.
#pragma once

#include <pullback/nn/module.h>
#include <pullback/ops/conv.h>

namespace pb {

struct LinearOptions {
  bool bias = true;
  /// Weights start normal with this deviation. By default they are uniform in +-inputs^-1/2. The bias starts at 0.
  std::optional<double> deviation;
};

/// y = x weight^T + bias
struct Linear : Module {
  Linear(Index inputs, Index outputs, TensorOptions options = {}, const LinearOptions& layer = {}, Location where = {});
  /// With these very tensors. `Linear(embedding->weight)` ties an output layer to an embedding.
  explicit Linear(Tensor weight, Tensor bias = {});
  Tensor operator()(const Located& x) const;

  Tensor weight;  ///< [outputs, inputs]
  Tensor bias;    ///< [outputs], or undefined.
};

/// Those of `conv2d`, and whether there is a bias.
struct Conv2dOptions {
  Size2d stride = 1, padding = 0, dilation = 1;
  Index groups = 1;
  bool bias = true;
};

/// `conv2d` from `inputs` channels to `outputs`. Weights start uniform in +-(elements of a filter)^-1/2, the bias at 0.
struct Conv2d : Module {
  Conv2d(Index inputs, Index outputs, const Size2d& kernel, TensorOptions options = {}, const Conv2dOptions& layer = {},
         Location where = {});
  Tensor operator()(const Located& x) const;

  Tensor weight;  ///< [outputs, inputs / groups, kernel height, kernel width]
  Tensor bias;    ///< [outputs], or undefined.
  ConvOptions settings;
};

/// `dropout` while the module `is_training`, and otherwise x itself.
struct Dropout : Module {
  explicit Dropout(double p);
  Tensor operator()(const Located& x) const;

  double p;
};

/// y = weight[ids]
struct Embedding : Module {
  Embedding(Index count, Index width, TensorOptions options = {}, double deviation = 1, Location where = {});
  /// With this very tensor.
  explicit Embedding(Tensor weight);
  Tensor operator()(const Located& ids) const;

  Tensor weight;  ///< [count, width]
};

/// y = x / sqrt(mean(x^2) + eps) * weight, over the last axis.
struct RmsNorm : Module {
  explicit RmsNorm(Index width, TensorOptions options = {}, double eps = 1e-6);
  Tensor operator()(const Located& x) const;

  Tensor weight;
  double eps;
};

/// y = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias, over the last axis.
struct LayerNorm : Module {
  explicit LayerNorm(Index width, TensorOptions options = {}, double eps = 1e-5);
  Tensor operator()(const Located& x) const;

  Tensor weight, bias;
  double eps;
};

}  // namespace pb
