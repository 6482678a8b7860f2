// The sums over tokens of kda_gradients_tiled.cu, where a head has one decay. D_ij then goes into P and Z, each sum is
// one plain product, and dg is the sum of the channels'.
//
// A term that dg gets from a row is taken back from a column, if both lie after its token. So that the two cancel, they
// must be rounded alike: P comes with the scale, and the rows of both copies of Z with beta's `divisor`.
#pragma once

#include <pullback/backends/cuda/kda/kda_dense_terms.cuh>

namespace pb::cuda::PB_PATH::gradients {

template <int D>
struct HeadMemory {
  static constexpr bool by_head = true;

  alignas(16) float logs[chunk_size];
  /// Each warp's share of what a token adds to dg up to itself, and after itself.
  float until[D / 16][chunk_size], since[D / 16][chunk_size];

  /// Adds the slice's part to that of the slices before it. For one whole warp, of which a lane takes two tokens.
  __device__ __forceinline__ void write_dg(const Heads<float>& dg, const Slice& slice, bool starts_empty) const {
    const int token = 2 * lane_index();
    float u[2] = {}, s[2] = {};
#pragma unroll
    for (int i = 0; i < D / 8; ++i) u[i % 2] += until[i / 2][token + i % 2], s[i % 2] += since[i / 2][token + i % 2];
    float all_until = u[0] + u[1], all_since = s[0] + s[1], others = 0;
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float later = __shfl_xor_sync(~0U, all_until, distance);
      const float earlier = __shfl_xor_sync(~0U, all_since, distance);
      others += (threadIdx.x & distance) != 0 ? earlier : later;
      all_until += later, all_since += earlier;
    }
    const float sums[2]{starts_empty && token == 0 ? 0 : others + u[1] + u[0], others + u[1] + s[0]};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      float* const to = dg.at(slice.chunk.batch, slice.chunk.first + token + i, slice.head);
      if (token + i < slice.chunk.count) *to = slice.channel == 0 ? sums[i] : *to + sums[i];
    }
    __syncwarp();
  }
};

template <int D>
class HeadTerms : public DenseTerms<D, HeadMemory<D>> {
 public:
  using Base = DenseTerms<D, HeadMemory<D>>;
  using Base::Base;

  /// Overwrites q and k with their gradients, and leaves the warp's shares of dg and dbeta.
  __device__ __forceinline__ void differentiate() {
    const int own = Strip::col(0);
    const float whole = shared_.own.logs[chunk_size - 1];
#pragma unroll
    for (int c = 0; c < Strip::lane_cols; ++c) {
      const float log = column_value(shared_.own.logs + own, c), through = fast_exp2(log);
      const float after = fast_exp2(whole - log), divisor = Beta{column_value(shared_.beta + own, c)}.divisor();
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        q_row_.at[r][c] *= scale_ * through, k_row_.at[r][c] *= divisor * through, k_end_.at[r][c] *= after;
      }
    }
    // The state's term belongs to every token, as one of the last token's does.
    const float last_term = threadIdx.x % 4 == 3 ? fast_exp2(whole) * (state_term_[0] + state_term_[1]) : 0;
    Fragments<chunk_size> q = load_transposed<chunk_size>(shared_.q, 0, 16 * warp_),
                          k = load_transposed<chunk_size>(shared_.k, 0, 16 * warp_);
    Strip k_col;
    start_product(k_col, q, view(shared_.p));
    start_adding(q_row_, k, view(shared_.p).transposed());
    start_adding(k_row_, k, view(shared_.minus_z).transposed());
    start_adding(k_col, k, view(shared_.beta_z));
    finish<0>(k_col, q_row_, k_row_);
#pragma unroll
    for (int block = 0; block < blocks; ++block) finish_block(block, k_col, block == blocks - 1 ? last_term : 0);
    __syncwarp();
  }

 private:
  using Base::block_of, Base::k_end_, Base::k_row_, Base::q_row_, Base::scale_, Base::shared_, Base::state_term_,
      Base::warp_;

  __device__ __forceinline__ void finish_block(int block, const Strip& k_cols, float last_term) {
    const Block q = block_of(shared_.q, block), k = block_of(shared_.k, block);
    const int token = 16 * block + Block::col(0);
    Block dq, dk;
    float dbeta[4] = {}, since[4] = {}, until[4] = {0, 0, 0, last_term};
    dq.for_each([&](float& x, int r, int c) {
      const int at = 4 * block + c;
      const float own = scale_ * column_value(shared_.p_diagonal + token, c);
      const float q_row = q_row_.at[r][at], k_row = -k_row_.at[r][at], k_col = k_cols.at[r][at];
      const float beta_row = Beta{column_value(shared_.beta + token, c)}.rest() * k_row, k_end = k_end_.at[r][at];
      x = q_row + own * k.at[r][c];
      dk.at[r][c] = beta_row + k_col + k_end + own * q.at[r][c];
      dbeta[c] += k.at[r][c] * k_row;  // read only where the divisor is 1
      until[c] += q.at[r][c] * q_row + k.at[r][c] * (beta_row - k_col);
      since[c] += k.at[r][c] * k_end;
    });
    __syncwarp();
    store_transposed(shared_.q, 16 * block, 16 * warp_, rounded(dq));
    store_transposed(shared_.k, 16 * block, 16 * warp_, rounded(dk));
    sum_over_channels(dbeta, shared_.dbeta[warp_] + token);
    sum_over_channels(until, shared_.own.until[warp_] + token);
    sum_over_channels(since, shared_.own.since[warp_] + token);
  }
};

}  // namespace pb::cuda::PB_PATH::gradients
