// The one description of a weight, behind `linear`, `lora_linear`, `nf4_linear` and `stacked_linear`. Internal.
#pragma once

#include <pullback/ops/nf4.h>

#include <variant>

namespace pb::detail {

/// y = x W^T + bias + lora.scale (dropout(x) lora.a^T) lora.b^T. All but W may be absent.
struct LinearWeight {                      // NOLINT(bugprone-exception-escape): as Tensor's assignment
  std::variant<Tensor, Nf4Tensor> matrix;  ///< W [outputs, inputs], with an alternative for each storage format.
  Tensor bias{};
  Lora lora{};
  Tensor key{};      ///< Of dropout's mask in one call.
  bool fp8 = false;  ///< Whether its products round their operands to fp8, as `ops::StackedLinear` defines.

  const Shape& shape() const { return is_quantized() ? get<Nf4Tensor>(matrix).shape : get<Tensor>(matrix).shape(); }
  bool is_quantized() const { return !holds_alternative<Tensor>(matrix); }
  Index rank() const { return lora.a.defined() ? lora.a.size(0) : 0; }
  /// W itself, or else W dequantised to `dtype`.
  Tensor dense(DType dtype) const;
  /// The same weight, with the generator's next key if it has dropout.
  LinearWeight with_next_key() &&;
  /// Checks what an op's patterns cannot.
  void validate() const;

  /// y from the op for this kind of weight, and y from unfused ops, without fp8.
  Tensor apply(const Tensor& x, Location where = {}) const;
  Tensor compose(const Tensor& x) const;

  /// Whether the GPU's fused path takes this weight: it needs bf16, and widths that are multiples of 8, or 16 in fp8.
  bool is_fusable(const Tensor& x) const;
  /// That path copies W to a workspace, which for a dense W and a generated token would triple the traffic.
  bool is_worth_copying(const Tensor& x) const { return is_quantized() || fp8 || x.rows() >= 64; }
};

inline Tensor matrix_of(const ops::LoraLinear& op) { return op.weight; }
inline Nf4Tensor matrix_of(const ops::Nf4Linear& op) {
  return {op.packed, op.absmax, {op.out_features, op.x.cols()}, op.block_size};
}
LinearWeight weight_of(const auto& op) {
  return {matrix_of(op), op.bias, {op.lora_a, op.lora_b, op.lora_scale, op.lora_dropout}, op.key};
}

}  // namespace pb::detail
