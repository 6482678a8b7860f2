// A frozen linear layer with a trainable low-rank update. Hu et al., "LoRA: low-rank adaptation of large language
// models".
#pragma once

#include <pullback/autograd/call.h>

namespace pb {

/// The update `scale` b a to a weight [N, K]. With neither matrix, there is none.
struct Lora {  // NOLINT(bugprone-exception-escape): as Tensor's assignment
  Tensor a;    ///< [rank, K]
  Tensor b;    ///< [N, rank]
  double scale = 1;
  double dropout = 0;  ///< Of the update's input. The weight itself sees all of x.
};

namespace ops {

/// y = x weight^T + bias + lora_scale (dropout(x) lora_a^T) lora_b^T. `key` draws the mask, and the VJP draws it again.
/// The gradients of bias, lora_a and lora_b are at least fp32.
struct LoraLinear {
  In<"*M K", own_grad, saved_for<"lora_a">> x;
  In<"N K", frozen, saved_for<"x">> weight;
  In<"N", optional, own_grad> bias{};
  In<"R K", optional, own_grad, saved_for<"x">> lora_a{};
  In<"N R", optional, own_grad, saved> lora_b{};
  In<"2", DType::int64, optional, saved> key{};
  double lora_scale = 1, lora_dropout = 0;
  Out<"*M N"> y{};
  Aux<"...", optional> low_rank{};  ///< lora_scale dropout(x) lora_a^T as a matrix, if lora_b wants a gradient.
  PB_OP("lora_linear", x, weight, bias, lora_a, lora_b, key, lora_scale, lora_dropout, y, low_rank);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void compose();
  static void samples(Samples& s);
};

}  // namespace ops

/// `weight` must be frozen, since it gets no gradient. `bias` may be undefined.
Tensor lora_linear(const Tensor& x, const Tensor& weight, const Tensor& bias, const Lora& lora, Location where = {});

}  // namespace pb
