// What the chunkwise kernels of `kda` share. In a chunk of 64 tokens, let Q = scale q, a = exp g, and D_ij the product
// of a over tokens j + 1 to i. With S the state that enters, and beta scaling rows:
//
//   Qg_i = Q_i D_0i     Kg_i = k_i D_0i     Kd_j = k_j D_j,64     gamma = D_0,64
//   Aqk_ij = Q_i . k_j D_ij  (j <= i)       Akk_ij = k_i . k_j D_ij  (j < i)       M = (I + beta Akk)^-1
//   N = M beta (V - Kg S)      O = Qg S + Aqk N      S' = gamma S + Kd^T N
//
// kda_factors_tiled.cu makes the first two lines for all chunks at once, kda_scan_tiled.cu walks along the third,
// either way, and kda_gradients_tiled.cu turns the two walks into gradients, again for all chunks at once.
//
// D_ij is never a quotient, which would overflow under a strong decay. Cut the chunk into blocks of 1, 2, 4, ...
// tokens: at one of these levels, j and i lie in two halves of one block. There D_ij is the product after j in its
// half, times the product up to i in its half. Both are at most 1, and each belongs to one token, so a level is a
// matrix product. From one level to the next, each takes on the total of the other half.
//
// Where all channels of a head share their decay, as in Gated DeltaNet, D_ij leaves the dot products, and no levels
// are needed: see kda_head_decay.cuh. The walks are the same.
//
// K and V are filled up with zeros to multiples of 64, so every matrix is a row of 64 x 64 panels. The kernels pass
// them on through global memory just as the tensor cores want them in shared memory.
#pragma once

#include <pullback/backends/cuda/kit/path.h>

#include <pullback/backends/cuda/kda/kda_gate.cuh>
#include <pullback/backends/cuda/kda/kda_segments.cuh>
#include <pullback/backends/cuda/kit/tile.cuh>

namespace pb::cuda::chunkwise {

inline constexpr int chunk_size = Chunks::size, panel_size = 64, max_head_size = 256;

using Panel = SharedTile<chunk_size, panel_size>;

/// Where the factors of one chunk and value head lie among its panels: in the order that a forward walk reads them.
struct Factors {
  int key_panels;

  __host__ __device__ constexpr int kg(int panel) const { return 2 * panel; }
  __host__ __device__ constexpr int qg(int panel) const { return 2 * panel + 1; }
  /// M^T is the sum of its rounding (0) and a remainder (1).
  __host__ __device__ constexpr int m_transposed(int term) const { return 2 * key_panels + term; }
  __host__ __device__ constexpr int aqk() const { return 2 * key_panels + 2; }
  __host__ __device__ constexpr int kd(int panel) const { return 2 * key_panels + 3 + panel; }
  __host__ __device__ constexpr int count() const { return kd(key_panels); }
};

/// An item is a chunk's slot and a value head.
struct Problem {
  Chunks chunks;
  Segments segments;
  int heads, group;  ///< Of values, and how many of them share a head of q and k.
  int key_size, value_size, key_panels, value_panels;
  bool decays_by_head;
  float scale;
  Panel* factors;
  float* scales;  ///< Each item's beta, then its gamma, and with a decay by head its logs.
  /// What a walk leaves in an item, transposed, for each panel of V: a panel for the tokens, then those of the state.
  /// Forwards these are N and S, and backwards their cotangents Y = M^T dN and dS'.
  Panel *forward, *backward;
  float* transitions;  ///< [cuts, HV, K, K]: that of the segment after each cut.

  __host__ __device__ Index items() const { return Index{chunks.slots()} * heads; }
  __device__ Index item(int slot, int head) const { return Index{slot} * heads + head; }
  __host__ __device__ int logs_in_scales() const { return chunk_size + key_panels * panel_size; }

  /// How much comes before an item in `factors`, in `scales`, and in either passage.
  __host__ __device__ Index factors_before(Index item) const { return item * Factors{key_panels}.count(); }
  __host__ __device__ Index scales_before(Index item) const {
    return item * (logs_in_scales() + (decays_by_head ? chunk_size : 0));
  }
  __host__ __device__ Index passages_before(Index item, int value_panel = 0) const {
    return (item * value_panels + value_panel) * (1 + key_panels);
  }
};

/// The tensors of one walk. Its states are fp32 [N, HV, K, V], and each of them may be absent, as may `to`.
struct Walk {
  bool is_backward;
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

/// How many shares of A_log's gradient an item leaves for each panel of K: one for each warp.
inline constexpr int gate_shares = 4;

/// All but beta are mappable. dq and dk have a head for each value head. With a `gate`, g and dg are its x and dx.
struct Tensors {
  Tensor q, k, v, g, beta;
  Gate gate{};
  Tensor d_o{};
  Buffer dq{}, dk{}, dg{}, dbeta{};
  /// For A_log and dt_bias: [slots, heads, key_panels gate_shares] and [slots, heads, K]. Empty slots are not written.
  Buffer dlogs{}, dbiases{};
  bool starts_empty = true;  ///< There is no initial state.
};

/// The three stages, as one path runs them.
template <KernelPath>
struct Kernels {
  static void make_factors(Stream stream, const Problem& a, const Tensors& tensors);
  static void make_head_factors(Stream stream, const Problem& a, const Tensors& tensors);
  static void scan(Stream stream, const Problem& a, const Walk& walk);
  static void make_gradients(Stream stream, const Problem& a, const Tensors& tensors);
};

}  // namespace pb::cuda::chunkwise
