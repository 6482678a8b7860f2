// The hidden units of `ttt`, for any size and dtype: cuBLASLt's products, and then a formula in place over them.
// A warp takes one token, whose row holds several arrays of units side by side.
#pragma once

#include <pullback/backends/cuda/gemm.h>

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>
#include <pullback/backends/cuda/reduce.cuh>
#include <pullback/backends/cuda/ttt/ttt_units.cuh>

namespace pb::cuda::fast_weights {

template <class Formula, class T, int N>
__global__ void apply_formula(T* all, Index rows, Index tokens, Index width, Rates rates, Rates gradients) {
  constexpr int inputs = Formula::firsts + Formula::seconds;
  const Index row = rows - 1 - thread_index() / 32;  // the product before has just left the last one in L2
  if (row < 0) return;
  const Rate rate = rates.load(row / tokens, row % tokens);
  Rate gradient{};
  for (Index unit = threadIdx.x % 32 * N; unit < width; unit += 32 * N) {
    T* first = all + row * inputs * width + unit;
    Pack<T, N> loaded[inputs];
#pragma unroll
    for (int m = 0; m < inputs; ++m) loaded[m] = Pack<T, N>::load(first + m * width);
    float out[N][Formula::results];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float in[inputs];
#pragma unroll
      for (int m = 0; m < inputs; ++m) in[m] = convert<float>(loaded[m][i]);
      Formula::apply(in, rate, out[i], gradient);
    }
#pragma unroll
    for (int m = 0; m < Formula::results; ++m)
      make_pack<T, N>([&](int i) { return out[i][m]; }).store(first + m * width);
  }
  if constexpr (Formula::rate_gradients) {
    gradient = {warp_reduce<Sum>(gradient.l0), warp_reduce<Sum>(gradient.l1), warp_reduce<Sum>(gradient.l2)};
    if (threadIdx.x % 32 == 0) gradients.store(row / tokens, row % tokens, gradient);
  }
}

/// [B, tokens, results dh], whose rows are dense.
template <class Formula, class T>
Tensor hidden_units(Stream stream, const UnitInputs& in) {
  const Index tokens = in.k.size(1), split = in.first.size(2), dh = split / Formula::firsts;
  const Buffer all = empty({in.k.size(0), tokens, split + Formula::seconds * dh}, in.k.options());
  gemm(stream, all.narrowed(2, 0, split), in.k, in.first);
  if (Formula::seconds > 0) gemm(stream, all.narrowed(2, split, Formula::seconds * dh), in.v, in.second.transposed());
  with_pack<T>(dh % pack_size<T> == 0, [&]<int N>() {
    launch(apply_formula<Formula, T, N>, per_item(32 * all.rows()), stream, all.data<T>(), all.rows(), tokens, dh,
           in.rates, in.gradients);
  });
  return all.narrowed(2, 0, Formula::results * dh);
}

}  // namespace pb::cuda::fast_weights
