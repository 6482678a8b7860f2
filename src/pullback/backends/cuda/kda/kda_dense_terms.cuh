// The part of kda_gradients_tiled.cu that no decay enters: its shared memory, and the dense products.
#pragma once

#include <pullback/backends/cuda/kda/kda_gate_passes.cuh>
#include <pullback/backends/cuda/kda/kda_head_decay.cuh>
#include <pullback/backends/cuda/kit/product.cuh>

namespace pb::cuda::PB_PATH::gradients {

inline constexpr int blocks = chunk_size / 16;

/// 16 channels of 16 tokens, and of all. A lane has two channels r, and in each half of a block two neighbouring
/// tokens.
using Block = WarpTile<16, 16>;
using Strip = WarpTile<16, chunk_size>;
using Square = Tile<chunk_size, chunk_size>;

/// How many threads start a copy. On Hopper a warp does, and each kind of copy has its own, so none holds up the rest.
template <int D>
inline constexpr int copiers = on_hopper ? 32 : 2 * D;

/// The operands of the dense products, for one panel of V.
template <int D>
struct Dense {
  Tile<panel_size, D> s, ds;
  Square n, y, d_o;
};

/// `Own` is what one kind of decay adds. For D = 64 and a decay by channel, this is all that a consumer card allows.
template <int D, class Own>
struct Memory {
  static constexpr int stages = D / panel_size;

  Dense<D> dense[stages];
  Tile<chunk_size, D> q, k;  ///< These become their gradients.
  Square p, minus_z, beta_z;
  Own own;
  alignas(8) float beta[chunk_size], p_diagonal[chunk_size], dbeta[D / 16][chunk_size];
  float yn[chunk_size];  ///< Where beta is all but 0, it gives way to the sum for dbeta.
  Slice slices[2];       ///< The current one and the next, for which the levels leave no registers.
  LoadBarrier<copiers<D>> dense_loaded[stages], rest_loaded;
};

/// A token's beta, as the product of a part that can be divided by and the rest.
struct Beta {
  float value;

  __device__ bool is_tiny() const { return !(value > 0x1p-20F); }
  __device__ float divisor() const { return is_tiny() ? 1 : value; }
  __device__ float rest() const { return is_tiny() ? value : 1; }
};

/// Of an 8 x 8 matrix of which a lane holds two entries, that of the diagonal in the lane's row.
__device__ __forceinline__ float on_diagonal(float first, float second) {
  const int lane = lane_index();
  return __shfl_sync(~0U, lane / 4 % 2 == 0 ? first : second, lane / 8, 4);
}

/// The same for the lane's row r of a warpgroup's 64 x 64 product.
__device__ __forceinline__ float diagonal(const Strip& product, int r) {
  const int warp = warp_index() % group_warps;
  float pair[2] = {};
#pragma unroll
  for (int i = 0; i < 2 * group_warps; ++i) {  // a product: a choice would become an index, and leave the registers
    pair[i % 2] = fmaf(i / 2 == warp ? 1 : 0, product.at[r][i / 2 * 4 + 2 * r + i % 2], pair[i % 2]);
  }
  return on_diagonal(pair[0], pair[1]);
}

/// Sums the four columns that each lane has of a `Block` over the warp's channels. `own` points to the sum of
/// `Block::col(0)`. Each exchange halves the values that a lane still has to sum.
__device__ __forceinline__ void sum_over_channels(const float (&values)[4], float* own) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
  const unsigned thread = ptx::thread_in_block();  // kept in a register, it would spill
#else
  const unsigned thread = threadIdx.x;
#endif
  const bool odd = (thread & 4) != 0, late = (thread & 8) != 0;
  const auto fold = [](bool keeps_second, float first, float second, int distance) {
    return (keeps_second ? second : first) + __shfl_xor_sync(~0U, keeps_second ? first : second, distance);
  };
  const float sum = fold(late, fold(odd, values[0], values[1], 4), fold(odd, values[2], values[3], 4), 8);
  const float total = sum + __shfl_xor_sync(~0U, sum, 16);
  if (thread % 32 < 16) own[8 * late + odd] = total;
}

/// One warp's channels of one chunk.
template <int D, class Own>
class DenseTerms {
 public:
  using Shared = Memory<D, Own>;
  static constexpr bool by_head = Own::by_head;

  __device__ __forceinline__ DenseTerms(Shared& shared, float scale)
      : shared_(shared), scale_(scale), warp_(warp_index()) {}

  /// The dense products, over the panels of V. `arrive(panel)` gives one's operands, and `leave(panel)` follows their
  /// use. In an item's first slice, P and Z are left in shared memory, for which `beta(token)` is called.
  template <class Arrive, class Leave, class Rate>
  __device__ __forceinline__ void multiply(int panels, bool is_first, Arrive arrive, Leave leave, Rate beta) {
    constexpr int groups = D / panel_size;
    const bool makes_p = is_first && warp_ < group_warps, makes_z = is_first && warp_ / group_warps == groups - 1;
    Strip products[2 / groups];  // two warpgroups make one each
    Strip &p = products[0], &z = products[2 / groups - 1];
    const int row = 16 * (warp_ % group_warps), token = row + Strip::row(0);
    float rates[2] = {};
    if (on_hopper && makes_z) rates[0] = beta(token), rates[1] = beta(token + 8);  // early, where registers allow
    Block states;
#pragma unroll 1
    for (int panel = 0; panel < panels; ++panel) {
      Dense<D>& dense = arrive(panel);
      Fragments<panel_size> s = load_transposed<panel_size>(dense.s, 0, 16 * warp_),
                            ds = load_transposed<panel_size>(dense.ds, 0, 16 * warp_);
      start_adding(q_row_, s, view(dense.d_o).transposed());
      start_adding(k_row_, s, view(dense.y));
      start_adding(k_end_, ds, view(dense.n));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int k = i / 2, h = i % 2;
        ptx::mma(states.at[0][2 * h], states.at[0][2 * h + 1], states.at[1][2 * h], states.at[1][2 * h + 1], s.at[k],
                 ds.at[k][h], ds.at[k][h + 2]);
      }
      if (makes_p) {
        start_adding(p, view(dense.d_o), view(dense.n));
        finish<0>(p);
      }
      if (makes_z) {
        start_adding(z, view(dense.y).transposed(), view(dense.n));
        finish<0>(z);
      }
      finish<0>(q_row_, k_row_, k_end_);
      leave(panel);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) state_term_[r] = on_diagonal(states.at[r][2 * r], states.at[r][2 * r + 1]);

    if (makes_p) {
      const float own[2]{diagonal(p, 0), diagonal(p, 1)};
      if constexpr (Own::by_head) decay_below_diagonal(p, row, shared_.own.logs, {scale_, scale_});
      store(shared_.p, row, rounded(p));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (Strip::col(0) == 0) shared_.p_diagonal[token + 8 * r] = own[r];
      }
      __syncwarp();
    }
    if (makes_z) {
      if (!on_hopper) rates[0] = beta(token), rates[1] = beta(token + 8);
      const float yn[2]{diagonal(z, 0), diagonal(z, 1)};
      if constexpr (Own::by_head) {
        decay_below_diagonal(z, row, shared_.own.logs, {Beta{rates[0]}.divisor(), Beta{rates[1]}.divisor()});
      }
      store(shared_.minus_z, row, rounded(z));
      z.for_each([&](float& x, int r, int /*c*/) { x *= Own::by_head ? -Beta{rates[r]}.rest() : -rates[r]; });
      store(shared_.beta_z, row, rounded(z));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (Strip::col(0) == 0) shared_.beta[token + 8 * r] = rates[r], shared_.yn[token + 8 * r] = yn[r];
      }
      __syncwarp();
    }
  }

 protected:
  __device__ __forceinline__ Block block_of(Tile<chunk_size, D>& tile, int block) const {
    return widened(load_transposed<16>(tile, 16 * block, 16 * warp_));
  }

  Shared& shared_;
  float scale_;
  int warp_;
  Strip q_row_, k_row_, k_end_;  ///< S dO^T, S Y^T and dS' N^T
  float state_term_[2];          ///< rowsum(S dS')
};

}  // namespace pb::cuda::PB_PATH::gradients
