// Several linear layers on one input, as one product.
#pragma once

#include <pullback/ops/glu_activation.h>
#include <pullback/ops/linear_weight.h>

namespace pb::ops {

/// y = [y_0 y_1 ...], where y_i = a W_i^T + biases_i + lora_scale (dropout_i(a) lora_a_i^T) lora_b_i^T, and W_i is
/// [out_features_i, K]. a is x; or, if `gated`, swiglu of the two halves of x with this `activation`, which the VJP
/// computes again. With `mlp`, the last layer is not stacked: it takes swiglu of the two halves of the others' result,
/// and y is its own. So the layers are gate, up and down, or gate_up and down. Any `residual` is added to y, by the
/// GEMM itself unless that is in fp8.
///
/// With `fp8`, y = q(a) q(W)^T + biases, da = q(g) q(W) and dW = q(g)^T q(a), where q is `fake_quantize`, by rows for a
/// and the cotangent g, and by tensor for the stacked W. W includes lora_scale lora_b lora_a, but the adapters'
/// gradients come from a and g unquantised. With dropout, the adapters are added in bf16 instead. swiglu's inputs and
/// result, and their cotangents, are rounded to bf16. On the GPU, it needs bf16, and sm_89 or later.
///
/// Give `weights`, or `packed` and `absmax` as in an `Nf4Tensor`. Each list has an item for every layer, or none; a
/// rank of 0 leaves a layer without an adapter. But `keys` has one for each adapter, which draws its own mask with it.
/// The gradients of all but x and `residual` are at least fp32. Layers call this op through `project_together` and
/// `project_swiglu`.
struct StackedLinear {
  In<"*M X", saved, own_grad> x;
  InList<"...", optional, saved, own_grad> weights{};
  InList<"...", optional, DType::uint8, saved> packed{};
  InList<"...", optional, DType::fp32, frozen, saved> absmax{};
  InList<"...", optional, own_grad> biases{};
  InList<"...", optional, saved, own_grad> lora_a{}, lora_b{};
  InList<"...", optional, DType::int64, saved> keys{};
  std::vector<Index> out_features{};
  Index block_size = 64;
  double lora_scale = 1;
  bool gated = false;
  double lora_dropout = 0;
  GluActivation activation = GluActivation::silu;
  bool mlp = false, fp8 = false;
  In<"*M R", optional, own_grad> residual{};
  Out<"*M N"> y{};
  Aux<"...", optional> low_rank{};                     ///< Each lora_scale dropout_i(a) lora_a_i^T, side by side.
  Aux<"...", optional> masks{};                        ///< Of dropout: for each adapter, a bit for each element of a.
  Aux<"...", optional> inner{};                        ///< With `mlp`: gate and up, as [rows, 2 hidden].
  Aux<"...", optional> last_low_rank{}, last_masks{};  ///< With `mlp`: `low_rank` and `masks` of the last layer.
  Aux<"...", optional> x_scales{}, last_scales{};      ///< With `fp8`: those of q(a), and of the last layer's input.
  Aux<"...", optional> maxima{};                       ///< With `fp8`: what the weights' scales come from.
  PB_OP("stacked_linear", x, weights, packed, absmax, biases, lora_a, lora_b, keys, out_features, block_size,
        lora_scale, gated, lora_dropout, activation, mlp, fp8, residual, y, low_rank, masks, inner, last_low_rank,
        last_masks, x_scales, last_scales, maxima);

  /// How many layers read a.
  std::size_t stacked_count() const { return out_features.size() - (mlp ? 1 : 0); }
  /// A layer's K.
  Index in_features(std::size_t layer) const;
  std::vector<detail::LinearWeight> layers() const;
  /// The layers must be alike in format, bias and `fp8`, and their adapters in scale and dropout.
  void set_layers(std::span<const detail::LinearWeight> all);
  void shapes(Dims& d) const;
  void compose();
  void compose_fp8();
  bool cuda_applies() const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace pb::ops
