// Reductions over the threads of a warp or a block, in a fixed order. Every thread must call, and gets the result.
#pragma once

#include <cmath>

namespace pb::cuda {

struct Sum {
  static constexpr float identity = 0;
  __device__ float operator()(float a, float b) const { return a + b; }
};

/// Ignores NaN.
struct Max {
  static constexpr float identity = -INFINITY;
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

/// Over each aligned group of `Lanes` lanes.
template <class Op, int Lanes = 32>
__device__ float warp_reduce(float value) {
#pragma unroll
  for (int distance = Lanes / 2; distance > 0; distance /= 2)
    value = Op{}(value, __shfl_xor_sync(~0U, value, distance));
  return value;
}

/// The block must be made of whole warps.
template <class Op>
__device__ float block_reduce(float value) {
  __shared__ float partial[32];
  const unsigned lane = threadIdx.x % 32;
  value = warp_reduce<Op>(value);
  __syncthreads();  // an earlier call may still be reading
  if (lane == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_reduce<Op>(lane < blockDim.x / 32 ? partial[lane] : Op::identity);
}

}  // namespace pb::cuda
