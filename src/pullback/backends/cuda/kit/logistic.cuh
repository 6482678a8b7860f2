// The sigmoid and its relatives.
#pragma once

#include <pullback/backends/cuda/fast_math.cuh>

namespace pb::cuda {

/// The tanh form would save an instruction, but keeps no relative accuracy for a negative z.
__device__ inline float fast_sigmoid(float z) { return fast_reciprocal(1 + fast_exp(-z)); }

/// silu(a), and its first two derivatives. They come from the sigmoid alone, so a huge a does no harm.
struct Silu {
  float value, slope, curvature;

  __device__ __forceinline__ explicit Silu(float a) {
    const float sigma = fast_sigmoid(a), rest = 1 - sigma;
    value = a * sigma;
    slope = fmaf(value, rest, sigma);
    curvature = sigma * rest * fmaf(a, rest - sigma, 2);
  }
};

/// Several functions of z from one exponential. All keep their relative accuracy in both tails.
class Logistic {
 public:
  __device__ explicit Logistic(float z) : z_(z), tail_(fast_exp(-fabsf(z))), larger_(fast_reciprocal(1 + tail_)) {}

  /// sigmoid(z), and 1 minus that.
  __device__ float value() const { return z_ >= 0 ? larger_ : tail_ * larger_; }
  __device__ float complement() const { return z_ >= 0 ? tail_ * larger_ : larger_; }

  /// log(1 + exp(z)). log1p(t) is 2 atanh(t / (2 + t)), whose series is exact in fp32 after seven terms for t <= 1, in
  /// a third of the instructions of log1pf.
  __device__ float softplus() const {
    const float s = tail_ * fast_reciprocal(2 + tail_);
    float series = 2.0F / 13;
#pragma unroll
    for (int odd = 11; odd > 0; odd -= 2) series = fmaf(series, s * s, 2.0F / static_cast<float>(odd));
    return fmaf(series, s, fmaxf(z_, 0));
  }

 private:
  float z_, tail_, larger_;
};

}  // namespace pb::cuda
