// What the chunkwise kernels of `kda` share. In a chunk of 64 tokens, let Q = scale q, a = exp g, and D_ij the product
// of a over tokens j + 1 to i. With S the state that enters, and beta scaling rows:
//
//   Qg_i = Q_i D_0i     Kg_i = k_i D_0i     Kd_j = k_j D_j,64     gamma = D_0,64
//   Aqk_ij = Q_i . k_j D_ij  (j <= i)       Akk_ij = k_i . k_j D_ij  (j < i)       M = (I + beta Akk)^-1
//   N = M beta (V - Kg S)      O = Qg S + Aqk N      S' = gamma S + Kd^T N
//
// kda_factors_sm90.cu makes the first two lines for all chunks at once, kda_scan_sm90.cu walks along the third, either
// way, and kda_gradients_sm90.cu turns the two walks into gradients, again for all chunks at once.
//
// D_ij is never a quotient, which would overflow under a strong decay. Cut the chunk into blocks of 1, 2, 4, ...
// tokens: at one of these levels, j and i lie in two halves of one block. There D_ij is the product after j in its
// half, times the product up to i in its half. Both are at most 1, and each belongs to one token, so a level is a
// matrix product. From one level to the next, each takes on the total of the other half.
#pragma once

#include <pullback/backends/cuda/kda/kda_sm90.h>

#include <pullback/backends/cuda/kda/kda_gate.cuh>
#include <pullback/backends/cuda/kit/chunks.cuh>
#include <pullback/backends/cuda/kit/product.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda::sm90 {

inline constexpr int chunk_size = Chunks::size;

/// Of one chunk and value head. These and `Passage` lie in global memory just as the tensor cores want them in shared
/// memory, where `Matrix` is `Tile`.
template <int D, template <int, int> class Matrix = SharedTile>
struct Factors {
  Matrix<chunk_size, D> qg, kg, kd;
  Matrix<chunk_size, chunk_size> aqk, m_transposed[2];  ///< M is the sum of its rounding and a remainder.
  float gamma[D], beta[chunk_size];
};

/// What a walk leaves in a chunk, transposed: forwards S and N, and backwards their cotangents dS' and Y = M^T dN.
template <int D, template <int, int> class Matrix = SharedTile>
struct Passage {
  Matrix<D, D> state;
  Matrix<D, chunk_size> tokens;
};

template <int D>
struct KdaArguments {
  Chunks chunks;
  int heads, group;  ///< Of values, and how many of them share a head of q and k.
  float scale;
  Factors<D>* factors;  ///< [slots, heads], as are the passages.
  Passage<D>*forward, *backward;

  __host__ __device__ Index items() const { return Index{chunks.slots()} * heads; }
  __device__ Index item(int slot, int head) const { return Index{slot} * heads + head; }
};

/// The tensors of one walk. Its states are fp32 [N, HV, K, V], and each of them may be absent, as may `to`.
struct Walk {
  Tensor from, first_state;  ///< v and the initial state, or the cotangents of o and the final state.
  Buffer to, last_state;     ///< o and the final state, or the gradients of v and the initial state.
};

/// What `gated_kda` has in place of g; all null for `kda`. The kernels branch on it, to keep the library small.
struct Gate {
  Heads<const BFloat16> x;
  const float *a_log, *dt_bias;
  float lower_bound;  ///< +0 for none. A tiny bound rounds to -0.

  __host__ __device__ explicit operator bool() const { return a_log != nullptr; }

  template <class F>
  __device__ __forceinline__ void with_curve(float rate, F f) const {
    signbit(lower_bound) ? f(GateCurve<true>{rate, lower_bound}) : f(GateCurve<false>{rate, 0});
  }
};

/// How many shares of A_log's gradient an item leaves: one for each warp.
template <int D>
inline constexpr int gate_shares = D / 16;

/// All but beta are mappable. dq and dk have a head for each value head. With a `gate`, g and dg are its x and dx.
struct KdaTensors {
  Tensor q, k, v, g, beta;
  Gate gate{};
  Tensor d_o{};
  Buffer dq{}, dk{}, dg{}, dbeta{};
  /// For A_log and dt_bias: [slots, heads, gate_shares] and [slots, heads, D]. Empty slots are not written.
  Buffer dlogs{}, dbiases{};
  bool starts_empty = true;  ///< There is no initial state.
};

template <int D>
void make_factors(Stream stream, const KdaArguments<D>& a, const KdaTensors& tensors);
template <int D, bool Backward>
void scan(Stream stream, const KdaArguments<D>& a, const Walk& walk);
template <int D>
void make_gradients(Stream stream, const KdaArguments<D>& a, const KdaTensors& tensors);

}  // namespace pb::cuda::sm90
