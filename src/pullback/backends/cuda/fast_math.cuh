// Functions that cost one special-function instruction each. Subnormal results become 0.
#pragma once

namespace pb::cuda {

/// 2^x, within 2 ulp.
__device__ inline float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// The relative error is about (2 + |x|) 2^-23.
__device__ inline float fast_exp(float x) { return fast_exp2(x * 1.44269504F); }

/// Within one ulp.
__device__ inline float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// The relative error is at most 2^-23.
__device__ inline float fast_sqrt(float x) {
  float y;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

}  // namespace pb::cuda
