// The sums over tokens of kda_gradients_tiled.cu, where each channel has a decay of its own. D_ij then stands inside
// the sums, so they go by the levels of kda_chunkwise.cuh. These run on mma.sync, which can skip the empty blocks.
#pragma once

#include <pullback/backends/cuda/kda/kda_dense_terms.cuh>

namespace pb::cuda::PB_PATH::gradients {

/// The products of the decays within each block of a level: through each token, after it, and in all.
struct Decay {
  Block through, after;
  float total[2][2];  ///< [r][half]

  /// For blocks of two tokens, from a = exp g.
  __device__ __forceinline__ explicit Decay(const Block& a) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = i / 2, c = i % 2 * 2;
      through.at[r][c] = a.at[r][c], after.at[r][c] = a.at[r][c + 1];
      through.at[r][c + 1] = total[r][c / 2] = a.at[r][c] * a.at[r][c + 1], after.at[r][c + 1] = 1;
    }
  }

  /// Joins each block with that of the lane at `distance`.
  __device__ __forceinline__ void join(int distance) {
    const bool is_later = (threadIdx.x & distance) != 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int r = i / 2, h = i % 2;
      const float other = __shfl_xor_sync(~0U, total[r][h], distance);
      total[r][h] *= other;
#pragma unroll
      for (int c = 2 * h; c < 2 * h + 2; ++c) {
        through.at[r][c] *= is_later ? other : 1;
        after.at[r][c] *= is_later ? 1 : other;
      }
    }
  }

  __device__ __forceinline__ void join_halves() {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int c = 0; c < 2; ++c) through.at[r][2 + c] *= total[r][0], after.at[r][c] *= total[r][1];
      total[r][0] = total[r][1] = total[r][0] * total[r][1];
    }
  }
};

template <class F>
__device__ __forceinline__ Block make_block(F f) {
  Block block;
  block.for_each([&](float& x, int r, int c) { x = f(r, c); });
  return block;
}

__device__ __forceinline__ Fragments<16> rounded_product(const Block& a, const Block& b) {
  return rounded(make_block([&](int r, int c) { return a.at[r][c] * b.at[r][c]; }));
}

/// Block (i, j) of a `Square` as right operands: top left, bottom left, top right, bottom right. They sum over j, or if
/// `Transposed` over i.
template <bool Transposed>
struct Weights {
  std::uint32_t at[4];

  __device__ __forceinline__ Weights(Square& matrix, int i, int j) {
    ptx::load_matrices<Transposed>(at, matrix.chunk_at(lane_index() % 16, lane_index() / 16, 16 * i, 2 * j));
  }

  __device__ __forceinline__ void add_product(Block& sum, const Fragments<16>& left) const {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      ptx::mma(sum.at[0][2 * h], sum.at[0][2 * h + 1], sum.at[1][2 * h], sum.at[1][2 * h + 1], left.at[0],
               at[Transposed ? 2 * h : h], at[Transposed ? 2 * h + 1 : h + 2]);
    }
  }
};

/// qrow, -krow and kcol of one block.
struct Sums {
  Block q_row, k_row, k_col;
};

/// The terms of the `Sums` whose two tokens lie in one block.
class NearTerms {
 public:
  template <class Shared>
  __device__ __forceinline__ NearTerms(Shared& shared, int block, const Block& q, const Block& k)
      : q_(q),
        k_(k),
        p_(shared.p, block, block),
        z_(shared.minus_z, block, block),
        p_columns_(shared.p, block, block),
        z_columns_(shared.beta_z, block, block) {}

  /// Takes `decay` from blocks of 2 to the whole 16.
  __device__ __forceinline__ Sums sum(const Block& a, Decay& decay) {
    add_level(0, make_block([&](int r, int c) { return c % 2 == 1 ? a.at[r][c] : 1; }));
#pragma unroll
    for (int level = 1; level < 3; ++level) {
      const bool is_later = (threadIdx.x & level) != 0;
      add_level(level,
                make_block([&](int r, int c) { return is_later ? decay.through.at[r][c] : decay.after.at[r][c]; }));
      decay.join(level);
    }
    add(1, 0, make_block([&](int r, int c) { return c >= 2 ? decay.through.at[r][c] : decay.after.at[r][c]; }), ~0U,
        ~0U);
    decay.join_halves();
    return sums_;
  }

 private:
  __device__ __forceinline__ void add_level(int level, const Block& e) {
    // An operand's register holds two inner tokens of one outer token. Keep the pairs that this level separates.
    const unsigned outer = threadIdx.x / 4 % 8, inner = threadIdx.x % 4 * 2;
    const unsigned kept =
        ((outer ^ inner) >> level == 1 ? 0xFFFFU : 0) | ((outer ^ (inner + 1)) >> level == 1 ? ~0xFFFFU : 0);
    const bool is_later = (outer >> level & 1) != 0;
    add(0, 0, e, is_later ? kept : 0, is_later ? 0 : kept);
    add(1, 1, e, is_later ? kept : 0, is_later ? 0 : kept);
  }

  /// The terms between rows in half `i` and columns in half `j`, whose decay is the product of their two `e`.
  __device__ __forceinline__ void add(int i, int j, const Block& e, unsigned row_mask, unsigned column_mask) {
    const Fragments<16> q = rounded_product(q_, e), k = rounded_product(k_, e);
    const auto add_to = [&](Block& sum, int h, const std::uint32_t(&left)[4], std::uint32_t first,
                            std::uint32_t second) {
      float y[4] = {};
      ptx::mma(y[0], y[1], y[2], y[3], left, first, second);
#pragma unroll
      for (int n = 0; n < 4; ++n) sum.at[n / 2][2 * h + n % 2] += e.at[n / 2][2 * h + n % 2] * y[n];
    };
    const int quarter = i + 2 * j;
    const std::uint32_t p = p_.at[quarter] & row_mask, z = z_.at[quarter] & row_mask;
    add_to(sums_.q_row, i, k.at[0], j == 0 ? p : 0, j == 0 ? 0 : p);
    add_to(sums_.k_row, i, k.at[0], j == 0 ? z : 0, j == 0 ? 0 : z);
    add_to(sums_.k_col, j, {q.at[0][2 * i], q.at[0][2 * i + 1], k.at[0][2 * i], k.at[0][2 * i + 1]},
           p_columns_.at[quarter] & column_mask, z_columns_.at[quarter] & column_mask);
  }

  const Block &q_, &k_;
  Weights<false> p_, z_;
  Weights<true> p_columns_, z_columns_;
  Sums sums_;
};

template <int D>
struct ChannelMemory {
  static constexpr bool by_head = false;

  Tile<chunk_size, 2 * D> g;  ///< It becomes its gradient.
  float earlier[blocks][D];   ///< What dg gets from before each block.
};

template <int D>
class ChannelTerms : public DenseTerms<D, ChannelMemory<D>> {
 public:
  using Base = DenseTerms<D, ChannelMemory<D>>;
  using Base::Base;

  /// Overwrites q, k and g with their gradients, and leaves the warp's share of dbeta.
  __device__ __forceinline__ void differentiate() {
    lane_ = lane_index();  // only now, or addresses would be made early and fill the registers
    look_ahead();
#pragma unroll
    for (int block = blocks - 1; block >= 0; --block) finish_block(block);
  }

 private:
  using Base::block_of, Base::k_end_, Base::k_row_, Base::q_row_, Base::scale_, Base::shared_, Base::state_term_,
      Base::warp_;

  __device__ __forceinline__ float& g_at(int block, int r, int c) const {
    const int lane = lane_;
    return reinterpret_cast<float*>(shared_.own.g.chunk_at(lane % 4 * 2 + c % 2, lane / 16, 16 * block + c / 2 * 8,
                                                           4 * warp_ + 2 * r))[lane / 4 % 4];
  }
  __device__ __forceinline__ float& earlier(int block, int r) const {
    return shared_.own.earlier[block][16 * warp_ + Block::row(r)];
  }
  __device__ __forceinline__ Block decays(int block) const {
    return make_block([&](int r, int c) { return fast_exp(g_at(block, r, c)); });
  }
  __device__ __forceinline__ void decay_over(Block& sum, int block) const {
    sum.for_each([&](float& x, int r, int /*c*/) { x *= total_[block][r]; });
  }

  /// The blocks are finished from the last, so this finds what each needs of those before it.
  __device__ __forceinline__ void look_ahead() {
    float ends[blocks][2] = {};
#pragma unroll
    for (int block = 0; block < blocks; ++block) {
      Decay decay(decays(block));
      decay.join(1);
      decay.join(2);
      decay.join_halves();
      total_[block][0] = decay.total[0][0], total_[block][1] = decay.total[1][0];
      if (block == blocks - 1) continue;
      Block key = block_of(shared_.k, block);
      key.for_each(
          [&](float& x, int r, int c) { ends[block][r] += (x *= decay.after.at[r][c]) * k_end_.at[r][4 * block + c]; });
      keys_[block] = rounded(key);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float rest = 1;
#pragma unroll
      for (int block = blocks - 1; block >= 0; --block) ends[block][r] *= rest, rest *= total_[block][r];
      float sum = rest * state_term_[r];
#pragma unroll
      for (int block = 0; block < blocks; ++block) {
        if (threadIdx.x % 4 == 0) earlier(block, r) = sum;
        if (block < blocks - 1) sum += warp_reduce<Sum, 4>(ends[block][r]);
      }
    }
    __syncwarp();
  }

  /// The terms from the state and from other blocks, without the decay inside this one. The decay of whole blocks
  /// belongs to a row of the sum, so Horner's rule applies it.
  __device__ __forceinline__ Sums far_terms(int block) const {
    Sums far{make_block([&](int r, int c) { return q_row_.at[r][4 * block + c]; }),
             make_block([&](int r, int c) { return k_row_.at[r][4 * block + c]; })};
#pragma unroll
    for (int j = 0; j < block; ++j) {
      decay_over(far.q_row, j);
      decay_over(far.k_row, j);
      Weights<false>(shared_.p, block, j).add_product(far.q_row, keys_[j]);
      Weights<false>(shared_.minus_z, block, j).add_product(far.k_row, keys_[j]);
    }
#pragma unroll
    for (int i = blocks - 1; i > block; --i) {
      if (i < blocks - 1) decay_over(far.k_col, i);
      Weights<true>(shared_.p, i, block).add_product(far.k_col, queries_[i]);
      Weights<true>(shared_.beta_z, i, block).add_product(far.k_col, keys_[i]);
    }
    return far;
  }

  __device__ __forceinline__ void finish_block(int block) {
    Block q = block_of(shared_.q, block);
    q.for_each([&](float& x, int /*r*/, int /*c*/) { x *= scale_; });
    const Block k = block_of(shared_.k, block), a = decays(block);
    Decay decay(a);
    const Sums near = NearTerms(shared_, block, q, k).sum(a, decay), far = far_terms(block);
    queries_[block] = rounded_product(q, decay.through);
    keys_[block] = rounded_product(k, decay.through);

    const int token = 16 * block + q.col(0);
    const auto of_token = [&](const float* values, int c) { return column_value(values + token, c); };
    Block dq, dk, since, until;  // the last two are dg's terms for the tokens after this one, and up to it
    float dbeta[4] = {};
    dq.for_each([&](float& x, int r, int c) {
      const float through = decay.through.at[r][c], after = decay.after.at[r][c], own = of_token(shared_.p_diagonal, c);
      const float q_row = near.q_row.at[r][c] + through * far.q_row.at[r][c];
      const float k_row = -(near.k_row.at[r][c] + through * far.k_row.at[r][c]),
                  beta_row = of_token(shared_.beta, c) * k_row;
      const float k_col = near.k_col.at[r][c] + after * far.k_col.at[r][c];
      const float k_end = after * rest_[r] * k_end_.at[r][4 * block + c];
      x = scale_ * (q_row + own * k.at[r][c]);
      dk.at[r][c] = beta_row + k_col + k_end + own * q.at[r][c];
      dbeta[c] += k.at[r][c] * k_row;
      until.at[r][c] = q.at[r][c] * q_row + k.at[r][c] * (beta_row - k_col);
      since.at[r][c] = k.at[r][c] * k_end;
    });
    __syncwarp();
    store_transposed(shared_.q, 16 * block, 16 * warp_, rounded(dq));
    store_transposed(shared_.k, 16 * block, 16 * warp_, rounded(dk));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      write_dg(block, r, until.at[r], since.at[r]);
      rest_[r] *= total_[block][r];
    }
    sum_over_channels(dbeta, shared_.dbeta[warp_] + token);
    __syncwarp();
  }

  /// dg_t = the sum of `until` over tokens from t on, plus that of `since` over those before t.
  __device__ __forceinline__ void write_dg(int block, int r, const float (&until)[4], const float (&since)[4]) {
    float all_until[2], all_since[2], other_lanes[2] = {};
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      all_until[h] = until[2 * h] + until[2 * h + 1], all_since[h] = since[2 * h] + since[2 * h + 1];
#pragma unroll
      for (int distance = 1; distance <= 2; ++distance) {
        const float u = __shfl_xor_sync(~0U, all_until[h], distance), s = __shfl_xor_sync(~0U, all_since[h], distance);
        other_lanes[h] += (threadIdx.x & distance) != 0 ? s : u;
        all_until[h] += u, all_since[h] += s;
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float others = later_[r] + earlier(block, r) + (h == 0 ? all_until[1] : all_since[0]) + other_lanes[h];
      g_at(block, r, 2 * h) = others + until[2 * h + 1] + until[2 * h];
      g_at(block, r, 2 * h + 1) = others + until[2 * h + 1] + since[2 * h];
    }
    later_[r] += all_until[0] + all_until[1];
  }

  int lane_;
  /// Of a block that is not finished, k decayed to its end. Of one that is, k and q decayed from its start.
  Fragments<16> keys_[blocks], queries_[blocks];
  float total_[blocks][2], rest_[2] = {1, 1};  ///< The decay over each block, and over all that are finished.
  float later_[2] = {};                        ///< What dg gets from the finished blocks.
};

}  // namespace pb::cuda::PB_PATH::gradients
