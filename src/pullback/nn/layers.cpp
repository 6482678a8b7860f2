#include <pullback/nn/layers.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>

#include <cmath>

namespace pb {
namespace {

double default_bound(Index fan_in) { return 1 / std::sqrt(static_cast<double>(std::max<Index>(fan_in, 1))); }

}  // namespace

Linear::Linear(Index inputs, Index outputs, TensorOptions options, const LinearOptions& layer, Location where) {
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

Tensor Linear::operator()(const Located& x) const { return linear(x, weight, bias, x.where); }

Conv2d::Conv2d(Index inputs, Index outputs, const Size2d& kernel, TensorOptions options, const Conv2dOptions& layer,
               Location where)
    : settings{layer.stride, layer.padding, layer.dilation, layer.groups} {
  require(layer.groups > 0 && inputs % layer.groups == 0 && outputs % layer.groups == 0,
          "Conv2d: groups must be positive and divide the ", inputs, " inputs and the ", outputs, " outputs, got ",
          layer.groups);
  const Shape filter = Shape{inputs / layer.groups} + kernel;
  const double bound = default_bound(filter.numel());
  const Tensor drawn = uniform(Shape{outputs} + filter, {DType::fp32, options.device}, -bound, bound, where);
  weight = parameter("weight", drawn.copy(options));
  bias = optional_parameter("bias", layer.bias ? zeros({outputs}, options) : Tensor());
}

Tensor Conv2d::operator()(const Located& x) const { return conv2d(x, weight, bias, settings, x.where); }

Dropout::Dropout(double p) : p(p) { require(p >= 0 && p <= 1, "Dropout: p must be between 0 and 1, got ", p); }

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

}  // namespace pb
