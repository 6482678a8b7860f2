#pragma once

#include <pullback/autograd/call.h>
#include <pullback/ops/glu_activation.h>

namespace pb {
namespace ops {

/// y = activation(gate) up: SwiGLU with "silu", GeGLU with "gelu_tanh", and the plain GLU with "sigmoid". Shazeer, "GLU
/// variants improve Transformer". The inputs may be the two halves of one matrix: they are read where they lie.
struct Swiglu {
  In<"*S", saved, strided> gate, up;
  GluActivation activation = GluActivation::silu;
  Out<"*S", cheap> y{};
  PB_OP("swiglu", gate, up, activation, y);
  static constexpr bool native_fp32 = true;

  /// An input as a matrix whose rows are contiguous: a view if possible. Both inputs give the same shape.
  Tensor as_rows(const Tensor& input) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

Tensor swiglu(const Tensor& gate, const Tensor& up, Location where = {});
Tensor swiglu(const Tensor& gate, const Tensor& up, GluActivation activation, Location where = {});

}  // namespace pb
