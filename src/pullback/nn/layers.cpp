#include <pullback/autograd/call_site.h>
#include <pullback/autograd/tape.h>
#include <pullback/nn/layers.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/batch_norm.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/linear_weight.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>
#include <pullback/ops/running_state.h>

#include <cmath>

namespace pb {
namespace {

double default_bound(Index fan_in) { return 1 / std::sqrt(static_cast<double>(std::max<Index>(fan_in, 1))); }

/// [count, channels / groups, kernel...]
Tensor draw_filters(const char* layer, Index count, Index channels, Index groups, const Shape& kernel,
                    TensorOptions options, Location where) {
  return detail::called_at(where, [&] {
    require(groups > 0 && count % groups == 0 && channels % groups == 0, layer,
            ": groups must be positive and divide both numbers of channels, ", channels, " and ", count, ", got ",
            groups);
    const Shape filter = Shape{channels / groups} + kernel;
    const double bound = default_bound(filter.numel());
    return uniform(Shape{count} + filter, {DType::fp32, options.device}, -bound, bound).copy(options);
  });
}

}  // namespace

Linear::Linear(Index inputs, Index outputs, TensorOptions options, const LinearOptions& layer, Location where)
    : fp8(layer.fp8) {
  const Shape shape{outputs, inputs};
  const TensorOptions fp32{DType::fp32, options.device};
  const double bound = default_bound(inputs);
  const Tensor drawn =
      layer.deviation ? normal(shape, fp32, 0, *layer.deviation, where) : uniform(shape, fp32, -bound, bound, where);
  weight = parameter("weight", drawn.copy(options));
  bias = optional_parameter("bias", layer.bias ? zeros({outputs}, options) : Tensor());
}

Linear::Linear(Tensor weight, Tensor bias)
    : weight(parameter("weight", std::move(weight))), bias(optional_parameter("bias", std::move(bias))) {}

Tensor Linear::operator()(const Located& x) const {
  if (fp8 && is_training()) return detail::LinearWeight{.matrix = weight, .bias = bias, .fp8 = true}.apply(x, x.where);
  return linear(x, weight, bias, x.where);
}

Conv2d::Conv2d(Index inputs, Index outputs, const Size2d& kernel, TensorOptions options, const Conv2dOptions& layer,
               Location where)
    : settings{layer.stride, layer.padding, layer.dilation, layer.groups} {
  weight = parameter("weight", draw_filters("Conv2d", outputs, inputs, layer.groups, kernel, options, where));
  bias = optional_parameter("bias", layer.bias ? zeros({outputs}, options) : Tensor());
}

Tensor Conv2d::operator()(const Located& x) const { return conv2d(x, weight, bias, settings, x.where); }

Conv1d::Conv1d(Index inputs, Index outputs, Index kernel, TensorOptions options, const Conv1dLayerOptions& layer,
               Location where)
    : settings{layer.stride, layer.padding, layer.dilation, layer.groups} {
  weight = parameter("weight", draw_filters("Conv1d", outputs, inputs, layer.groups, {kernel}, options, where));
  bias = optional_parameter("bias", layer.bias ? zeros({outputs}, options) : Tensor());
}

Tensor Conv1d::operator()(const Located& x) const { return conv1d(x, weight, bias, settings, x.where); }

ConvTranspose2d::ConvTranspose2d(Index inputs, Index outputs, const Size2d& kernel, TensorOptions options,
                                 const ConvTranspose2dOptions& layer, Location where)
    : settings{layer.stride, layer.padding, layer.output_padding, layer.dilation, layer.groups} {
  weight = parameter("weight", draw_filters("ConvTranspose2d", inputs, outputs, layer.groups, kernel, options, where));
  bias = optional_parameter("bias", layer.bias ? zeros({outputs}, options) : Tensor());
}

Tensor ConvTranspose2d::operator()(const Located& x) const {
  return conv_transpose2d(x, weight, bias, settings, x.where);
}

Dropout::Dropout(double p, Location where) : p(p) {
  require(p >= 0 && p <= 1, "Dropout: p must be between 0 and 1, got ", p, "\n  called at ", where);
}

Tensor Dropout::operator()(const Located& x) const { return is_training() ? dropout(x, p, x.where) : Tensor(x); }

Embedding::Embedding(Index count, Index width, TensorOptions options, double deviation, Location where)
    : weight(parameter("weight",
                       normal({count, width}, {DType::fp32, options.device}, 0, deviation, where).copy(options))) {}

Embedding::Embedding(Tensor weight) : weight(parameter("weight", std::move(weight))) {}

Tensor Embedding::operator()(const Located& ids) const { return embedding(weight, ids, ids.where); }

RmsNorm::RmsNorm(Index width, TensorOptions options, double eps)
    : weight(parameter("weight", ones({width}, options))), eps(eps) {}

Tensor RmsNorm::operator()(const Located& x) const { return rms_norm(x, weight, eps, x.where); }

LayerNorm::LayerNorm(Index width, TensorOptions options, double eps)
    : weight(parameter("weight", ones({width}, options))), bias(parameter("bias", zeros({width}, options))), eps(eps) {}

Tensor LayerNorm::operator()(const Located& x) const { return layer_norm(x, weight, bias, eps, x.where); }

BatchNorm::BatchNorm(Index channels, TensorOptions options, const BatchNormLayerOptions& layer, Location where)
    : momentum(layer.momentum), eps(layer.eps) {
  require(momentum >= 0 && momentum <= 1, "BatchNorm: momentum must be between 0 and 1, got ", momentum,
          "\n  called at ", where);
  const TensorOptions wide{widened(options.dtype), options.device};
  weight = optional_parameter("weight", layer.affine ? ones({channels}, options) : Tensor());
  bias = optional_parameter("bias", layer.affine ? zeros({channels}, options) : Tensor());
  running_mean = buffer("running_mean", zeros({channels}, wide));
  running_var = buffer("running_var", ones({channels}, wide));
  num_batches_tracked = buffer("num_batches_tracked", zeros({}, {DType::int64, options.device}));
}

Tensor BatchNorm::operator()(const Located& x) const {
  return detail::called_at(x.where, [&] {
    Tensor y = batch_norm(x, running_mean, running_var, weight, bias, {is_training(), momentum, eps}, x.where);
    const Untaped untaped;
    if (is_training()) update_state(num_batches_tracked, num_batches_tracked + 1, x.where);
    return y;
  });
}

GroupNorm::GroupNorm(Index groups, Index channels, TensorOptions options, const GroupNormOptions& layer, Location where)
    : groups(groups), eps(layer.eps) {
  require(groups > 0 && channels % groups == 0, "GroupNorm: groups must be positive and divide the ", channels,
          " channels, got ", groups, "\n  called at ", where);
  weight = optional_parameter("weight", layer.affine ? ones({channels}, options) : Tensor());
  bias = optional_parameter("bias", layer.affine ? zeros({channels}, options) : Tensor());
}

Tensor GroupNorm::operator()(const Located& x) const { return group_norm(x, groups, weight, bias, eps, x.where); }

}  // namespace pb
