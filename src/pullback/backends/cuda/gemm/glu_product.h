// The GEMMs of a gated MLP, with the activation and its VJP as their epilogues. All matrices are bf16, with rows that
// start on 16-byte boundaries and hold a multiple of 8 elements.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/settings.h>
#include <pullback/core/tensor.h>
#include <pullback/ops/glu_activation.h>

namespace pb::cuda {

struct Glu {
  GluActivation activation;  ///< silu or gelu_tanh.
  Tensor both;               ///< [M, 2 H]: gate, and then up.
  Tensor hidden;             ///< [M, H]: activation(gate) up.
};

/// Sets `both`, if it is defined, to x [gate ; up]^T, and `hidden` from that.
template <KernelPath Path>
void glu_product(Stream stream, const Glu& glu, const Tensor& x, const Tensor& gate, const Tensor& up);

/// Sets `d_both` to the gradient of `both`, where g w is that of `hidden`; and `hidden` itself, if it is defined.
template <KernelPath Path>
void glu_product_vjp(Stream stream, const Glu& glu, const Tensor& g, const Tensor& w, const Tensor& d_both);

}  // namespace pb::cuda
