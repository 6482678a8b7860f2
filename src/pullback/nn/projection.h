// The linear layer of a pretrained model: dense or quantised, with or without an adapter.
#pragma once

#include <pullback/nn/module.h>
#include <pullback/ops/glu_activation.h>
#include <pullback/ops/linear_weight.h>
#include <pullback/ops/split_rope.h>

namespace pb {

/// y = x W^T + bias, and after `add_lora` also + scale (dropout(x) A^T) B^T. W is [outputs, inputs].
/// The constructors keep the tensors that they are given, and copy nothing.
class Projection : public Module {
 public:
  /// The parameters `weight` and, if it is defined, `bias`.
  explicit Projection(Tensor weight, Tensor bias = {});
  /// The buffers `weight` (the packed bytes) and `weight.absmax`. `dtype` is that of x, the bias and the adapter.
  Projection(Nf4Tensor weight, DType dtype, Tensor bias = {});

  /// Freezes W and the bias, and adds the parameters `lora_A.weight` [rank, inputs], drawn in fp32 and uniform in
  /// +-inputs^-1/2, and `lora_B.weight` [outputs, rank], zero. Dropout applies only while the module `is_training`.
  /// Copies of the handle that were made earlier do not get the adapter.
  void add_lora(Index rank, double scale, double dropout = 0);

  /// While the module `is_training`, the products of both passes take their operands in fp8: see docs/quantisation.md.
  /// It changes no tensor of `state()`. On the GPU it needs bf16, and sm_89 or later; the CPU emulates it, slowly.
  void set_fp8(bool fp8 = true);
  bool is_fp8() const { return weight_.fp8; }

  /// Where its GEMM can add `*residual` at no cost, it does, and leaves that undefined. Otherwise the caller adds it.
  Tensor operator()(const Located& x, Tensor* residual = nullptr) const;
  friend Tensor project_swiglu(const Located& x, const std::vector<Child<Projection>>& gate_and_up,
                               const Child<Projection>& down, GluActivation activation, Tensor* residual);
  friend SplitRopeResult project_qkv(const Located& x, const std::vector<Child<Projection>>& projections, Index heads,
                                     Index kv_heads, const RopeTables& tables, const Tensor& positions);
  friend Tensor project_together(const Located& x, const std::vector<Child<Projection>>& projections);

  Index inputs() const { return weight_.shape()[1]; }
  Index outputs() const { return weight_.shape()[0]; }
  bool is_quantized() const { return weight_.is_quantized(); }
  /// Undefined if there is none.
  const Tensor& bias() const { return weight_.bias; }
  /// Its matrices are undefined before `add_lora`.
  const Lora& lora() const { return weight_.lora; }

  /// W, and W + scale B A, as new tensors with no history. They are fp32, or fp64 in an fp64 layer.
  Tensor decoded_weight() const;
  Tensor merged_weight() const;

 private:
  /// Without dropout and fp8, unless the module `is_training`.
  detail::LinearWeight active_weight() const;
  void adopt_bias(Tensor bias);
  static std::vector<detail::LinearWeight> active_weights(std::span<const Child<Projection>> projections);

  detail::LinearWeight weight_;
  TensorOptions options_;
};

/// The projections of x, side by side on the last axis. In bf16 on the GPU it is one op and one GEMM, on the terms that
/// docs/quantisation.md gives. Otherwise, and under `Unfused`, each runs in its own `NameScope`.
Tensor project_together(const Located& x, const std::vector<Child<Projection>>& projections);

/// `split_rope` of `project_together`, in the "half" style and with no norms. `positions` may be undefined. For the
/// common sizes of a head, RoPE is the epilogue of the GEMM.
SplitRopeResult project_qkv(const Located& x, const std::vector<Child<Projection>>& projections, Index heads,
                            Index kv_heads, const RopeTables& tables, const Tensor& positions);

/// `down(swiglu(gate(x), up(x)))`. It is one op on the same terms, or two if only down differs.
Tensor project_swiglu(const Located& x, const Child<Projection>& gate, const Child<Projection>& up,
                      const Child<Projection>& down, GluActivation activation = GluActivation::silu);
/// The same for a list of gate and up, or of one projection that has the rows of both. `residual` is as in
/// `Projection`.
Tensor project_swiglu(const Located& x, const std::vector<Child<Projection>>& gate_and_up,
                      const Child<Projection>& down, GluActivation activation, Tensor* residual = nullptr);

}  // namespace pb
