// What `ttt` does to the hidden units between its products. A warp takes one token, whose row holds several arrays of
// `width` units side by side, so that products with a common operand are one product.
#pragma once

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/logistic.cuh>
#include <pullback/backends/cuda/pack.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda::fast_weights {

struct Rows {
  Index tokens, width;

  Grid grid() const { return per_item(32 * tokens); }
  /// Negative for a spare warp. The last token goes first, since the product before has just left it in L2.
  __device__ Index token() const { return tokens - 1 - thread_index() / 32; }
};

/// `count` tokens of each batch row of three [B, length, 1] tensors.
struct Rates {
  float *lr0, *lr1, *lr2;
  Index first, count, length;

  __device__ Index at(Index token) const { return token / count * length + first + token % count; }
};

/// silu and its first two derivatives.
struct Silu {
  __device__ explicit Silu(float a) {
    const Logistic logistic(a);
    const float sigmoid = logistic.value(), rest = logistic.complement();
    value = a * sigmoid;
    slope = sigmoid + value * rest;
    curve = sigmoid * rest * (2 + a * (rest - sigmoid));
  }
  float value, slope, curve;
};

/// N neighbouring units of each of a token's arrays.
template <class T, int N, int Arrays>
class Units {
 public:
  __device__ Units(T* all, Rows rows, Index unit)
      : first_(all + rows.token() * Arrays * rows.width + unit), width_(rows.width) {}

  struct Values {
    Pack<T, N> pack;
    __device__ float operator[](int i) const { return convert<float>(pack[i]); }
  };
  __device__ Values load(int array) const { return {Pack<T, N>::load(first_ + array * width_)}; }
  __device__ void store(int array, const float (&values)[N]) const {
    make_pack<T, N>([&](int i) { return values[i]; }).store(first_ + array * width_);
  }

 private:
  T* first_;
  Index width_;
};

/// [A B] to [H].
template <class T, int N>
__global__ void gate(Rows rows, T* hidden, T* work) {
  if (rows.token() < 0) return;
  for (Index unit = threadIdx.x % 32 * N; unit < rows.width; unit += 32 * N) {
    const Units<T, N, 2> in(hidden, rows, unit);
    const auto a = in.load(0), b = in.load(1);
    float h[N];
#pragma unroll
    for (int i = 0; i < N; ++i) h[i] = Silu(a[i]).value * b[i];
    Units<T, N, 1>(work, rows, unit).store(0, h);
  }
}

/// Given [A B], takes `work` from [- - dH] to [dA dB H].
template <class T, int N>
__global__ void gate_vjp(Rows rows, T* hidden, T* work) {
  if (rows.token() < 0) return;
  for (Index unit = threadIdx.x % 32 * N; unit < rows.width; unit += 32 * N) {
    const Units<T, N, 2> in(hidden, rows, unit);
    const Units<T, N, 3> out(work, rows, unit);
    const auto a = in.load(0), b = in.load(1);
    const auto dh = out.load(2);
    float da[N], db[N], h[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Silu s(a[i]);
      da[i] = dh[i] * b[i] * s.slope;
      db[i] = dh[i] * s.value;
      h[i] = s.value * b[i];
    }
    out.store(0, da);
    out.store(1, db);
    out.store(2, h);
  }
}

/// [A B C] to [l0 P, l2 R, l1 H], which may overwrite it.
template <class T, int N>
__global__ void ascent_terms(Rows rows, T* hidden, T* work, Rates rates) {
  if (rows.token() < 0) return;
  const Index at = rates.at(rows.token());
  const float l0 = rates.lr0[at], l1 = rates.lr1[at], l2 = rates.lr2[at];
  for (Index unit = threadIdx.x % 32 * N; unit < rows.width; unit += 32 * N) {
    const Units<T, N, 3> in(hidden, rows, unit), out(work, rows, unit);
    const auto a = in.load(0), b = in.load(1), c = in.load(2);
    float p[N], r[N], h[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Silu s(a[i]);
      p[i] = l0 * (c[i] * b[i] * s.slope);
      r[i] = l2 * (c[i] * s.value);
      h[i] = l1 * (s.value * b[i]);
    }
    out.store(0, p);
    out.store(1, r);
    out.store(2, h);
  }
}

/// Given [A B C], takes `work` from [Z0 Z2 - - Z1 -] to [l0 P, l2 R, dA, dB, l1 H, dC]. Null gradients are skipped.
template <class T, int N>
__global__ void ascent_terms_vjp(Rows rows, T* hidden, T* work, Rates rates, Rates gradients) {
  if (rows.token() < 0) return;
  const Index at = rates.at(rows.token());
  const float l0 = rates.lr0[at], l1 = rates.lr1[at], l2 = rates.lr2[at];
  float dl0 = 0, dl1 = 0, dl2 = 0;
  for (Index unit = threadIdx.x % 32 * N; unit < rows.width; unit += 32 * N) {
    const Units<T, N, 3> in(hidden, rows, unit);
    const Units<T, N, 6> out(work, rows, unit);
    const auto a = in.load(0), b = in.load(1), c = in.load(2);
    const auto z0 = out.load(0), z2 = out.load(1), z1 = out.load(4);
    float results[6][N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Silu s(a[i]);
      const float p = c[i] * b[i] * s.slope, r = c[i] * s.value, h = s.value * b[i];
      const float dp = l0 * z0[i], dr = l2 * z2[i], dh = l1 * z1[i];
      dl0 += z0[i] * p;
      dl1 += z1[i] * h;
      dl2 += z2[i] * r;
      results[0][i] = l0 * p;
      results[1][i] = l2 * r;
      results[2][i] = dp * c[i] * b[i] * s.curve + (dr * c[i] + dh * b[i]) * s.slope;
      results[3][i] = dp * c[i] * s.slope + dh * s.value;
      results[4][i] = l1 * h;
      results[5][i] = dp * b[i] * s.slope + dr * s.value;
    }
#pragma unroll
    for (int array = 0; array < 6; ++array) out.store(array, results[array]);
  }
  const auto finish = [&](float* gradient, float part) {
    const float sum = warp_reduce<Sum>(part);
    if (gradient != nullptr && threadIdx.x % 32 == 0) gradient[at] = sum;
  };
  finish(gradients.lr0, dl0);
  finish(gradients.lr1, dl1);
  finish(gradients.lr2, dl2);
}

}  // namespace pb::cuda::fast_weights
