// Softmaxes that never see a whole row at once (Milakov and Gimelshein, "Online normalizer calculation for softmax").
#pragma once

#include <cfloat>
#include <numbers>
#include <pullback/backends/cuda/fast_math.cuh>
#include <pullback/backends/cuda/reduce.cuh>
#include <utility>

namespace pb::cuda {

/// 2^(score scale2 - shift), and 0 for a score of -inf. With lse2 as the shift, it is an element of P.
__device__ inline float softmax_weight(float score, float scale2, float shift) {
  return fast_exp2(fmaf(score, scale2, -shift));
}

/// The softmax of one row, met a tile at a time.
/// The row is spread over `Lanes` neighbouring lanes, and the whole warp must call. Hidden scores are -inf.
template <int Lanes>
class OnlineSoftmax {
 public:
  /// Makes room for the next scores, and returns the factor for whatever earlier weights gave. The shift need only keep
  /// weights in range, so it moves when one would pass 2^8, and the factor is nearly always 1.
  template <int N>
  __device__ __forceinline__ float rescale(const float (&scores)[N], float scale2) {
    float largest = scores[0];
#pragma unroll
    for (int c = 1; c < N; ++c) largest = fmaxf(largest, scores[c]);
    largest = warp_reduce<Max, Lanes>(largest) * scale2;
    const bool moves = largest > shift_ + 8;
    const float factor = moves ? fast_exp2(shift_ - largest) : 1;
    shift_ = moves ? largest : shift_;
    total_ *= factor;
    return factor;
  }

  /// Turns those scores into weights, which are not yet normalised.
  template <int N>
  __device__ __forceinline__ void weigh(float (&scores)[N], float scale2) {
#pragma unroll
    for (float& x : scores) total_ += x = softmax_weight(x, scale2, shift_);
  }

  /// Counts a score towards the total, but leaves it no weight.
  __device__ __forceinline__ void drop(float& score, float scale2) {
    total_ += softmax_weight(std::exchange(score, -INFINITY), scale2, shift_);
  }

  struct Result {
    float normalizer, lse;  ///< 0 and +inf for an empty row.
  };
  __device__ Result finish() const {
    const float total = warp_reduce<Sum, Lanes>(total_);
    if (total == 0) return {0, INFINITY};
    return {__fdividef(1, total), (shift_ + __log2f(total)) * std::numbers::ln2_v<float>};
  }
  /// With one more score, in base 2.
  __device__ Result finish(float extra) const {
    const float total = warp_reduce<Sum, Lanes>(total_), shift = fmaxf(shift_, extra), kept = fast_exp2(shift_ - shift);
    if (total == 0) return {0, INFINITY};
    const float whole = fmaf(total, kept, fast_exp2(extra - shift));
    return {__fdividef(kept, whole), (shift + __log2f(whole)) * std::numbers::ln2_v<float>};
  }

 private:
  float shift_ = -FLT_MAX, total_ = 0;  // finite, or a row that has seen nothing yet would compute inf - inf
};

/// One thread's softmax, in base e and IEEE fp32, that meets one score at a time.
struct SerialSoftmax {
  float shift = -FLT_MAX, total = 0;

  struct Step {
    float weight, kept;  ///< Of the new score, and the factor for what the earlier ones gave.
  };
  __device__ Step meet(float score) {
    const float smaller = expf(-fabsf(score - shift));
    const Step step = score > shift ? Step{1, smaller} : Step{smaller, 1};
    shift = fmaxf(shift, score), total = fmaf(total, step.kept, step.weight);
    return step;
  }
  __device__ float normalizer() const { return total == 0 ? 0 : 1 / total; }
};

}  // namespace pb::cuda
