// What the kernels of the classification losses share.
#pragma once

#include <pullback/backends/cuda/runtime.h>

#include <cmath>

namespace pb::cuda {

struct Targets {
  const std::int32_t* classes;
  Index limit, ignored;

  /// A target out of range is reported once, by `checked`, and then treated as ignored.
  __device__ bool counts(Index target) const { return target != ignored && target >= 0 && target < limit; }
  __device__ bool checked(Index row, Fault bad_target) const {
    const Index target = classes[row];
    if (target != ignored && !counts(target)) bad_target.report(target, limit);
    return counts(target);
  }
};

/// What the softmax sees of a logit z, and the slope of that.
struct Uncapped {
  __device__ float operator()(float z) const { return z; }
  __device__ float slope(float /*z*/) const { return 1; }
};

struct SoftCap {
  explicit SoftCap(double limit) : cap(static_cast<float>(limit)), inverse(static_cast<float>(1 / limit)) {}

  /// The columns that pad a row hold -inf, and must not count.
  __device__ float operator()(float z) const { return __fmul_rn(tanhf(z * inverse), z == -INFINITY ? INFINITY : cap); }
  __device__ float slope(float z) const {
    const float t = tanhf(z * inverse);
    return fmaf(-t, t, 1);
  }

  float cap, inverse;
};

}  // namespace pb::cuda
