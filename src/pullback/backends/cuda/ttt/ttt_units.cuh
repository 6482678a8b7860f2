// What `ttt` does to one hidden unit of one token, between its products. A formula takes `firsts` products of a key
// with matrices like W0, then `seconds` products of a value with matrices like W1^T, and gives `results` numbers.
#pragma once

#include <pullback/core/tensor.h>

#include <pullback/backends/cuda/kit/logistic.cuh>

namespace pb::cuda::fast_weights {

/// A token's three learning rates, or their gradients.
struct Rate {
  float l0, l1, l2;
};

/// `count` tokens of each batch row of three [B, length, 1] tensors. With null tensors, the rates are 1.
struct Rates {
  float *lr0, *lr1, *lr2;
  Index first, count, length;

  __device__ Rate load(Index batch, Index token) const {
    if (lr0 == nullptr) return {1, 1, 1};
    const Index at = batch * length + first + token;
    return {lr0[at], lr1[at], lr2[at]};
  }
  /// Skips the null tensors.
  __device__ void store(Index batch, Index token, Rate rate) const {
    const Index at = batch * length + first + token;
    if (lr0 != nullptr) lr0[at] = rate.l0;
    if (lr1 != nullptr) lr1[at] = rate.l1;
    if (lr2 != nullptr) lr2[at] = rate.l2;
  }
};

/// [A B] to [H].
struct Gate {
  static constexpr int firsts = 2, seconds = 0, results = 1;
  static constexpr bool rate_gradients = false;

  __device__ static void apply(const float (&in)[2], Rate /*l*/, float (&out)[1], Rate& /*dl*/) {
    out[0] = Silu(in[0]).value * in[1];
  }
};

/// [A B C] to [l0 P, l2 R, l1 H]. With q for k, the cotangent of o for v and rates of 1, that is [dA dB H].
struct Ascent {
  static constexpr int firsts = 2, seconds = 1, results = 3;
  static constexpr bool rate_gradients = false;

  __device__ static void apply(const float (&in)[3], Rate l, float (&out)[3], Rate& /*dl*/) {
    const auto [a, b, c] = in;
    const Silu s(a);
    out[0] = l.l0 * (c * b * s.slope);
    out[1] = l.l2 * (c * s.value);
    out[2] = l.l1 * (s.value * b);
  }
};

/// [Z0 Z2 A B Z1 C] to [l0 P, l2 R, dA, dB, l1 H, dC]. Adds the unit's share to `dl`.
struct AscentVjp {
  static constexpr int firsts = 4, seconds = 2, results = 6;
  static constexpr bool rate_gradients = true;

  __device__ static void apply(const float (&in)[6], Rate l, float (&out)[6], Rate& dl) {
    const auto [z0, z2, a, b, z1, c] = in;
    const Silu s(a);
    const float p = c * b * s.slope, r = c * s.value, h = s.value * b;
    const float dp = l.l0 * z0, dr = l.l2 * z2, dh = l.l1 * z1;
    dl.l0 += z0 * p;
    dl.l1 += z1 * h;
    dl.l2 += z2 * r;
    out[0] = l.l0 * p;
    out[1] = l.l2 * r;
    out[2] = dp * c * b * s.curvature + (dr * c + dh * b) * s.slope;
    out[3] = dp * c * s.slope + dh * s.value;
    out[4] = l.l1 * h;
    out[5] = dp * b * s.slope + dr * s.value;
  }
};

/// A formula's arguments, for some tokens of each batch row.
struct UnitInputs {
  Tensor k, v;           ///< [B, tokens, d]
  Tensor first, second;  ///< [B, d, firsts dh] and [B, seconds dh, d]
  Rates rates{}, gradients{};
};

}  // namespace pb::cuda::fast_weights
