// Functions that cost one special-function instruction each. Subnormal results become 0.
#pragma once

namespace pb::cuda {

/// The relative error is about (2 + |x|) 2^-23.
__device__ inline float fast_exp(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x * 1.44269504F));
  return y;
}

/// Within one ulp.
__device__ inline float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace pb::cuda
