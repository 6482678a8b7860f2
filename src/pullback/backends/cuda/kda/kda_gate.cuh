// The formula of `kda_gate`, for one head, in terms of z = x + dt_bias.
#pragma once

#include <pullback/backends/cuda/kit/logistic.cuh>

namespace pb::cuda {

template <bool Bounded>
struct GateCurve {
  float rate, lower_bound;

  /// One element's gradient of z, and its share of that of A_log.
  struct Gradients {
    float z, a_log;
  };

  __device__ __forceinline__ float operator()(float z) const {
    return Bounded ? lower_bound * fast_sigmoid(rate * z) : -rate * Logistic(z).softplus();
  }

  __device__ __forceinline__ Gradients pull_back(float z, float dg) const {
    const float scaled = (Bounded ? lower_bound : -1) * rate * dg;
    const Logistic curve(Bounded ? rate * z : z);
    const float dz = scaled * (Bounded ? curve.value() * curve.complement() : curve.value());
    return {dz, Bounded ? z * dz : scaled * curve.softplus()};
  }
};

}  // namespace pb::cuda
