#include <pullback/ops/arithmetic.h>
#include <pullback/ops/linear_weight.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>
#include <pullback/ops/stacked_linear.h>

namespace pb::detail {

Tensor LinearWeight::dense(DType dtype) const {
  return is_quantized() ? nf4_dequantize(get<Nf4Tensor>(matrix), dtype) : get<Tensor>(matrix);
}

LinearWeight LinearWeight::with_next_key() && {
  if (lora.a.defined() && lora.dropout > 0) key = next_key(lora.a.device());
  return std::move(*this);
}

void LinearWeight::validate() const {
  if (is_quantized()) get<Nf4Tensor>(matrix).validate();
  require(lora.a.defined() == lora.b.defined(), "lora_a and lora_b go together, but ",
          lora.a.defined() ? "lora_b" : "lora_a", " is missing");
  require(!lora.a.defined() || rank() >= 1, "the rank must be at least 1, but lora_a is ", lora.a);
  require(std::isfinite(lora.scale), "lora_scale must be finite, got ", lora.scale);
  require(lora.dropout >= 0 && lora.dropout <= 1, "lora_dropout must be between 0 and 1, got ", lora.dropout);
  require(!lora.a.defined() || lora.dropout == 0 || key.defined(), "lora_dropout needs a key");
}

Tensor LinearWeight::apply(const Tensor& x, Location where) const {
  if (fp8) {
    require(x.defined() && x.rank() > 0 && x.cols() == shape()[1], "stacked_linear: x must have ", shape()[1],
            " columns, as the weight has shape ", shape(), ", got ", x, "\n  called at ", where);
    ops::StackedLinear op{.x = x};
    op.set_layers({this, 1});
    return call(std::move(op), where).y;
  }
  const auto& [a, b, scale, dropout] = lora;
  if (const auto* w = get_if<Nf4Tensor>(&matrix)) {
    require(w->shape.rank() == 2, "nf4_linear: weight must be a matrix, got the shape ", w->shape, "\n  called at ",
            where);
    require(!x.defined() || x.cols() == w->shape[1], "nf4_linear: x must have ", w->shape[1],
            " columns, as the weight has shape ", w->shape, ", got ", x, "\n  called at ", where);
    return call(ops::Nf4Linear{x, w->packed, w->absmax, bias, a, b, key, w->shape[0], w->block_size, scale, dropout},
                where)
        .y;
  }
  if (!a.defined()) return linear(x, get<Tensor>(matrix), bias, where);
  return call(ops::LoraLinear{x, get<Tensor>(matrix), bias, a, b, key, scale, dropout}, where).y;
}

Tensor LinearWeight::compose(const Tensor& x) const {
  Tensor y = linear(x, dense(x.dtype()), bias);
  if (!lora.a.defined()) return y;
  const Tensor kept = lora.dropout > 0 ? Tensor(call(ops::Dropout{.x = x, .key = key, .p = lora.dropout}).y) : x;
  return y + linear(linear(kept, lora.a) * lora.scale, lora.b);
}

bool LinearWeight::is_fusable(const Tensor& x) const {
  const auto fits = [](Index size, Index step) { return size > 0 && size % step == 0 && size <= Index{1} << 30; };
  const Index unit = fp8 ? 16 : 8;
  return x.options() == TensorOptions{DType::bf16, Device::cuda} && fits(x.rows(), 1) && fits(shape()[0], unit) &&
         fits(shape()[1], unit) && (rank() == 0 || fits(rank(), 1));
}

}  // namespace pb::detail
