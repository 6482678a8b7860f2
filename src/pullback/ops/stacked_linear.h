// Several linear layers on one input, as one product.
#pragma once

#include <pullback/ops/glu_activation.h>
#include <pullback/ops/linear_weight.h>

namespace pb::ops {

/// y = [y_0 y_1 ...], where y_i = a W_i^T + biases_i + lora_scale (dropout_i(a) lora_a_i^T) lora_b_i^T, and W_i is
/// [out_features_i, K]. a is x; or, if `gated`, swiglu of the two halves of x with this `activation`, which the VJP
/// computes again.
///
/// Give `weights`, or `packed` and `absmax` as in an `Nf4Tensor`. Each list has an item for every layer, or none; a
/// rank of 0 leaves a layer without an adapter. But `keys` has one for each adapter, which draws its own mask with it.
/// The gradients of all but x are at least fp32. Layers call this op through `project_together` and `project_swiglu`.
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
  Out<"*M N"> y{};
  Aux<"...", optional> low_rank{};  ///< Each lora_scale dropout_i(a) lora_a_i^T, side by side.
  Aux<"...", optional> masks{};     ///< Of dropout: for each adapter, a bit for each element of a.
  PB_OP("stacked_linear", x, weights, packed, absmax, biases, lora_a, lora_b, keys, out_features, block_size,
        lora_scale, gated, lora_dropout, activation, y, low_rank, masks);

  /// K.
  Index in_features() const { return gated ? x.cols() / 2 : x.cols(); }
  std::vector<detail::LinearWeight> layers() const;
  /// The layers must be alike in format and bias, and their adapters in scale and dropout.
  void set_layers(std::span<const detail::LinearWeight> all);
  void shapes(Dims& d) const;
  void compose();
  bool cuda_applies() const;
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace pb::ops
