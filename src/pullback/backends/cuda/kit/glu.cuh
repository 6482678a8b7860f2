// The activations of gated linear units.
#pragma once

#include <pullback/ops/glu_activation.h>

#include <pullback/backends/cuda/kit/logistic.cuh>

namespace pb::cuda {

template <GluActivation Activation>
struct GluGate {
  float value, slope;

  __device__ __forceinline__ explicit GluGate(float a) {
    constexpr pb::detail::GluForm form = pb::detail::form_of(Activation);
    constexpr auto linear = static_cast<float>(form.linear), cubic = static_cast<float>(form.cubic);
    const float term = cubic * fminf(a * a, static_cast<float>(pb::detail::GluForm::largest_square));
    const float sigma = fast_sigmoid(cubic == 0 ? a : a * (linear + term));
    const float rest = cubic == 0 ? 1 - sigma : (1 - sigma) * (linear + 3 * term);
    value = form.scaled ? a * sigma : sigma;
    slope = form.scaled ? sigma * (1 + a * rest) : sigma * rest;
  }
};

}  // namespace pb::cuda
