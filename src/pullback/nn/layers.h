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
  bool fp8 = false;  ///< As `Linear::fp8`.
};

/// y = x weight^T + bias
struct Linear : Module {
  Linear(Index inputs, Index outputs, TensorOptions options = {}, const LinearOptions& layer = {}, Location where = {});
  /// With these very tensors. `Linear(embedding->weight)` ties an output layer to an embedding.
  explicit Linear(Tensor weight, Tensor bias = {});
  Tensor operator()(const Located& x) const;

  Tensor weight;     ///< [outputs, inputs]
  Tensor bias;       ///< [outputs], or undefined.
  bool fp8 = false;  ///< Whether the products take fp8 operands while the module `is_training`, as in a `Projection`.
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

/// Those of `conv1d`, and whether there is a bias.
struct Conv1dLayerOptions {
  Index stride = 1, padding = 0, dilation = 1, groups = 1;
  bool bias = true;
};

/// `conv1d`, which starts as `Conv2d` does.
struct Conv1d : Module {
  Conv1d(Index inputs, Index outputs, Index kernel, TensorOptions options = {}, const Conv1dLayerOptions& layer = {},
         Location where = {});
  Tensor operator()(const Located& x) const;

  Tensor weight;  ///< [outputs, inputs / groups, kernel]
  Tensor bias;    ///< [outputs], or undefined.
  Conv1dOptions settings;
};

/// Those of `conv_transpose2d`, and whether there is a bias.
struct ConvTranspose2dOptions {
  Size2d stride = 1, padding = 0, output_padding = 0, dilation = 1;
  Index groups = 1;
  bool bias = true;
};

/// `conv_transpose2d`. Its weight starts as that of a `Conv2d` from `outputs` channels to `inputs`, and the bias at 0.
struct ConvTranspose2d : Module {
  ConvTranspose2d(Index inputs, Index outputs, const Size2d& kernel, TensorOptions options = {},
                  const ConvTranspose2dOptions& layer = {}, Location where = {});
  Tensor operator()(const Located& x) const;

  Tensor weight;  ///< [inputs, outputs / groups, kernel height, kernel width]
  Tensor bias;    ///< [outputs], or undefined.
  ConvTransposeOptions settings;
};

/// `dropout` while the module `is_training`, and otherwise x itself.
struct Dropout : Module {
  explicit Dropout(double p, Location where = {});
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

struct BatchNormLayerOptions {
  double momentum = 0.1;  ///< A batch's share in the running statistics.
  double eps = 1e-5;
  bool affine = true;  ///< Whether there are a weight and a bias.
};

/// `batch_norm` of [N, channels, ...]. While the module `is_training` it uses the batch's statistics and updates the
/// running ones, and otherwise it uses those.
struct BatchNorm : Module {
  explicit BatchNorm(Index channels, TensorOptions options = {}, const BatchNormLayerOptions& layer = {},
                     Location where = {});
  Tensor operator()(const Located& x) const;

  Tensor weight, bias;
  Tensor running_mean, running_var;  ///< Buffers, in at least fp32.
  Tensor num_batches_tracked;        ///< An int64 buffer of rank 0, which counts the calls in training.
  double momentum, eps;
};

struct GroupNormOptions {
  double eps = 1e-5;
  bool affine = true;  ///< Whether there are a weight and a bias.
};

/// `group_norm` of [N, channels, ...].
struct GroupNorm : Module {
  GroupNorm(Index groups, Index channels, TensorOptions options = {}, const GroupNormOptions& layer = {},
            Location where = {});
  Tensor operator()(const Located& x) const;

  Tensor weight, bias;
  Index groups;
  double eps;
};

}  // namespace pb
