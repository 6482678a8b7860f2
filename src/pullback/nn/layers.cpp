#include <pullback/nn/layers.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>

#include <cmath>

namespace pb {

Linear::Linear(Index inputs, Index outputs, TensorOptions options, const LinearOptions& layer) {
  const Shape shape{outputs, inputs};
  const TensorOptions fp32{DType::fp32, options.device};
  const double bound = 1 / std::sqrt(static_cast<double>(std::max<Index>(inputs, 1)));
  const Tensor drawn = layer.deviation ? normal(shape, fp32, 0, *layer.deviation) : uniform(shape, fp32, -bound, bound);
  weight = parameter("weight", drawn.copy(options));
  if (layer.bias) bias = parameter("bias", zeros({outputs}, options));
}

Tensor Linear::operator()(const Tensor& x) const { return linear(x, weight, bias); }

Embedding::Embedding(Index count, Index width, TensorOptions options, double deviation)
    : weight(parameter("weight", normal({count, width}, {DType::fp32, options.device}, 0, deviation).copy(options))) {}

Tensor Embedding::operator()(const Tensor& ids) const { return embedding(weight, ids); }

RmsNorm::RmsNorm(Index width, TensorOptions options, double eps)
    : weight(parameter("weight", ones({width}, options))), eps(eps) {}

Tensor RmsNorm::operator()(const Tensor& x) const { return rms_norm(x, weight, eps); }

LayerNorm::LayerNorm(Index width, TensorOptions options, double eps)
    : weight(parameter("weight", ones({width}, options))), bias(parameter("bias", zeros({width}, options))), eps(eps) {}

Tensor LayerNorm::operator()(const Tensor& x) const { return layer_norm(x, weight, bias, eps); }

}  // namespace pb
