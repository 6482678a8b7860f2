// Turning N pairs of channels in a thread's registers.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/ops/rope.h>

#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {

/// Channel `channel` of a head. Only the scalar form of a kernel takes channels that are not neighbours.
template <int N, class T>
__device__ T* channel_at(T* head, Index channel, Index stride) {
  return head + (N > 1 ? channel : channel * stride);
}

template <int N>
struct Angles {
  Pack<float, N> cos, sin;
};

struct RotaryTables {
  const float *cos, *sin;
  const int* positions;
  Index rows, pairs;
  float sign;  ///< Of sin: -1 in a VJP.
  Fault bad_position;

  /// Of pairs `pair` to `pair + N - 1`, for token t of its row, which is number `token` of all. Zeros for a bad
  /// position.
  template <int N>
  __device__ Angles<N> at(Index token, Index t, Index pair) const {
    const Index row = positions ? positions[token] : t;
    if (row < 0 || row >= rows) {
      bad_position.report(row, rows);
      return {};
    }
    const auto sines = Pack<float, N>::load(sin + row * pairs + pair);
    return {Pack<float, N>::load(cos + row * pairs + pair),
            make_pack<float, N>([&](int i) { return sign * sines[i]; })};
  }
};

/// With no `cos`, they have no pairs.
inline RotaryTables rotary_tables(const Tensor& cos, const Tensor& sin, const Tensor& positions, float sign,
                                  const char* message) {
  if (!cos.defined()) return {};
  return {cos.data<float>(), sin.data<float>(), positions.data<int>(), cos.rows(), cos.cols(), sign, fault(message)};
}

/// N neighbouring pairs, in the two packs of channels where `Style` keeps them.
template <class T, int N, RopeStyle Style>
struct Pairs {
  static constexpr bool half = Style == RopeStyle::half;
  Pack<T, N> packs[2];

  /// The first channel of pack `which`, for the pairs that start at `pair` of a head's `count`.
  __device__ static Index channel(int which, Index pair, Index count) {
    return half ? pair + which * count : 2 * pair + which * N;
  }

  __device__ static Pairs load(const T* head, Index stride, Index pair, Index count) {
    return {Pack<T, N>::load(channel_at<N>(head, channel(0, pair, count), stride)),
            Pack<T, N>::load(channel_at<N>(head, channel(1, pair, count), stride))};
  }

  __device__ void store(T* head, Index stride, Index pair, Index count) const {
    store_whole(channel_at<N>(head, channel(0, pair, count), stride), packs[0]);
    store_whole(channel_at<N>(head, channel(1, pair, count), stride), packs[1]);
  }

  /// The intrinsics pin the order of roundings, so all forms give the same bits.
  template <RopeStyle To>
  __device__ Pairs<T, N, To> turned(const Angles<N>& angles) const {
    const auto element = [&](int e) {  // of the result's 2 N
      const int i = To == RopeStyle::half ? e % N : e / 2, side = To == RopeStyle::half ? e / N : e % 2;
      const int low = half ? i : 2 * i, high = half ? N + i : 2 * i + 1;
      const float a = packs[low / N][low % N], b = packs[high / N][high % N], c = angles.cos[i], s = angles.sin[i];
      return side == 0 ? __fmaf_rn(a, c, -__fmul_rn(b, s)) : __fmaf_rn(a, s, __fmul_rn(b, c));
    };
    return {make_pack<T, N>(element), make_pack<T, N>([&](int e) { return element(N + e); })};
  }
};

}  // namespace pb::cuda
