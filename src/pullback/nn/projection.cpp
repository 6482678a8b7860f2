#include <pullback/autograd/tape.h>
#include <pullback/nn/projection.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>

#include <cmath>

namespace pb {

Projection::Projection(Tensor weight, Tensor bias) {
  require(weight.defined() && weight.rank() == 2 && is_float(weight.dtype()),
          "Projection: weight must be a float matrix, got ", weight);
  options_ = weight.options();
  weight_ = parameter("weight", std::move(weight));
  adopt_bias(std::move(bias));
}

Projection::Projection(Nf4Tensor weight, DType dtype, Tensor bias) : quantized_(std::move(weight)) {
  require(quantized_.shape.rank() == 2, "Projection: weight must be a matrix, got the shape ", quantized_.shape);
  require(is_float(dtype), "Projection: dtype must be a float type, got ", dtype);
  quantized_.validate();
  options_ = quantized_.packed.options(dtype);
  buffer("weight", quantized_.packed);
  buffer("weight.absmax", quantized_.absmax);
  adopt_bias(std::move(bias));
}

void Projection::adopt_bias(Tensor bias) {
  if (!bias.defined()) return;
  require(bias.shape() == Shape{outputs()} && bias.options() == options_, "Projection: bias must be ", options_.dtype,
          Shape{outputs()}, " on ", options_.device, ", got ", bias, " on ", bias.device());
  bias_ = parameter("bias", std::move(bias));
}

void Projection::add_lora(Index rank, double scale, double dropout) {
  require(!lora_.a.defined(), "add_lora: this projection already has an adapter");
  require(rank >= 1, "add_lora: rank must be at least 1, got ", rank);
  require(std::isfinite(scale), "add_lora: scale must be finite, got ", scale);
  require(dropout >= 0 && dropout <= 1, "add_lora: dropout must be between 0 and 1, got ", dropout);
  const double bound = 1 / std::sqrt(static_cast<double>(std::max<Index>(inputs(), 1)));
  const Tensor a = to(uniform({rank, inputs()}, {DType::fp32, options_.device}, -bound, bound), options_);
  const Tensor b = zeros({outputs(), rank}, options_);
  set_frozen();
  lora_ = {parameter("lora_A.weight", a), parameter("lora_B.weight", b), scale, dropout};
}

Tensor Projection::operator()(const Tensor& x) const {
  Lora lora = lora_;
  if (!is_training()) lora.dropout = 0;
  if (is_quantized()) return nf4_linear(x, quantized_, bias_, lora);
  return lora.a.defined() ? lora_linear(x, weight_, bias_, lora) : linear(x, weight_, bias_);
}

Tensor Projection::decoded_weight() const {
  const DType wide = widened(options_.dtype);
  return is_quantized() ? nf4_dequantize(quantized_, wide) : weight_.detached().copy(weight_.options(wide));
}

Tensor Projection::merged_weight() const {
  if (!lora_.a.defined()) return decoded_weight();
  const Untaped untaped;
  const DType wide = widened(options_.dtype);
  return decoded_weight() + matmul(lora_.scale * to(lora_.b, wide), to(lora_.a, wide));
}

}  // namespace pb
