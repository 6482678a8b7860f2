// The one form in which kernels see a call of `linear`, `lora_linear`, `nf4_linear` or `stacked_linear`; and the
// general path for one weight, on either device. There the adapter's GEMM is written first and W's accumulates onto it,
// so no pass adds the two.
#pragma once

#include <pullback/ops/linear_weight.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/random.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/stacked_linear.h>

namespace pb::detail {

struct LinearCall {
  /// A weight, and where its gradients go: null if they are not wanted.
  struct Layer : LinearWeight {
    Buffer *d_matrix = nullptr, *d_bias = nullptr, *d_lora_a = nullptr, *d_lora_b = nullptr;
  };

  explicit LinearCall(ops::Linear& op) : x(op.x), y(op.y) {
    layers.push_back({{op.weight, op.bias}, wanted(op.weight), wanted(op.bias)});
  }
  template <class Op>  // `LoraLinear` or `Nf4Linear`
  explicit LinearCall(Op& op) : x(op.x), y(op.y), low_rank(&op.low_rank) {
    layers.push_back({weight_of(op), nullptr, wanted(op.bias), wanted(op.lora_a), wanted(op.lora_b)});
  }
  explicit LinearCall(ops::StackedLinear& op)
      : x(op.x),
        y(op.y),
        low_rank(&op.low_rank),
        masks(&op.masks),
        inner(&op.inner),
        last_low_rank(&op.last_low_rank),
        last_masks(&op.last_masks),
        x_scales(&op.x_scales),
        last_scales(&op.last_scales),
        maxima(&op.maxima),
        residual(op.residual),
        gated(op.gated),
        mlp(op.mlp),
        fp8(op.fp8),
        activation(op.activation) {
    const auto next = [this](std::vector<Field>& list) { return list.empty() ? nullptr : wanted(list[layers.size()]); };
    for (const LinearWeight& layer : op.layers())
      layers.push_back({layer, next(op.weights), next(op.biases), next(op.lora_a), next(op.lora_b)});
  }

  /// The layers that read x, or else an MLP's last.
  std::span<const Layer> stack(bool last) const {
    return last ? std::span(layers).last(1) : std::span(layers).first(layers.size() - (mlp ? 1 : 0));
  }

  /// `gemm(c, a, b, options)` is as `cuda::gemm`.
  void forward(const auto& gemm) const {
    const Layer& layer = layers[0];
    const Tensor in = flat(x), out = flat(y), w = layer.dense(x.dtype()).transposed();
    if (layer.rank() == 0) return gemm(out, in, w, {.bias = layer.bias});
    const Tensor skinny = product(gemm, masked(in), layer.lora.a.transposed(), x.dtype(), layer.lora.scale);
    gemm(out, skinny, layer.lora.b.transposed(), {.bias = layer.bias});
    gemm(out, in, w, {.accumulate = true});
    if (layer.d_lora_b != nullptr) low_rank->set(skinny);
  }

  /// With h = s g B: dx = g W + mask(h A), dW = g^T x, dA = h^T mask(x) and dB = g^T low_rank.
  void backward(const auto& gemm) const {
    const Layer& layer = layers[0];
    const Tensor g = flat(y.grad);
    const DType dtype = g.dtype(), wide = widened(dtype);
    if (layer.d_bias != nullptr) *layer.d_bias = sum_to(g, layer.bias.shape(), wide);
    if (layer.d_matrix != nullptr) *layer.d_matrix = product(gemm, g.transposed(), flat(x), wide);
    if (layer.d_lora_b != nullptr) *layer.d_lora_b = product(gemm, g.transposed(), *low_rank, wide);
    if (!x.wants_grad() && layer.d_lora_a == nullptr) return;
    const Tensor h = layer.rank() > 0 ? product(gemm, g, layer.lora.b, dtype, layer.lora.scale) : Tensor();
    if (layer.d_lora_a != nullptr) *layer.d_lora_a = product(gemm, h.transposed(), masked(flat(x)), wide);
    if (!x.wants_grad()) return;
    const Tensor w = layer.dense(dtype);
    const Tensor dx = h.defined() ? masked(product(gemm, h, layer.lora.a, dtype)) : product(gemm, g, w, dtype);
    if (h.defined()) gemm(dx, g, w, {.accumulate = true});
    x.grad = dx.reshaped(x.shape());
  }

  Field &x, &y, *low_rank = nullptr, *masks = nullptr;
  Field *inner = nullptr, *last_low_rank = nullptr, *last_masks = nullptr;
  Field *x_scales = nullptr, *last_scales = nullptr, *maxima = nullptr;
  std::vector<Layer> layers;  ///< With `mlp`, the last is down.
  Tensor residual;
  bool gated = false, mlp = false, fp8 = false;
  GluActivation activation = GluActivation::silu;

 private:
  static Buffer* wanted(Field& input) { return input.wants_grad() ? &input.grad : nullptr; }
  static Tensor flat(const Tensor& t) { return t.rank() == 2 ? t : t.as_matrix(); }

  static Tensor product(const auto& gemm, const Tensor& a, const Tensor& b, DType dtype, double scale = 1) {
    Tensor c = empty({a.size(0), b.size(1)}, a.options(dtype));
    gemm(c, a, b, {.scale = scale});
    return c;
  }

  /// Dropout is linear, and so its own VJP.
  Tensor masked(const Tensor& matrix) const {
    const double p = layers[0].lora.dropout;
    return p > 0 ? call(ops::Dropout{.x = matrix, .key = layers[0].key, .p = p}).y : matrix;
  }
};

}  // namespace pb::detail
