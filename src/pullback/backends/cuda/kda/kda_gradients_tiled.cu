// The gradients of q, k, g and beta, from what the two walks left in each chunk. See kda_chunkwise.cuh.
//
// With P = dO N^T and Z = -Y N^T, a token's gradient has a part as a row, which reads, and as a column, which is read:
//
//   qrow_i = (dO S^T)_i D_0i + sum_{j<i} P_ij k_j D_ij        kcol_j = sum_{i>j} (P_ij Q_i + beta_i Z_ij k_i) D_ij
//   krow_i = -(Y S^T)_i D_0i + sum_{j<i} Z_ij k_j D_ij        kend_j = (N dS'^T)_j D_j,64
//
//   dq = scale (qrow + P_ii k)      dk = beta krow + kcol + kend + P_ii Q      dbeta_i = Y_i . v_i + k_i . krow_i
//   dg_t = sum_{i>=t} [Q qrow + k (beta krow - kcol)]_i + sum_{j<t} [k kend]_j + gamma rowsum(S dS')
//
// This form of dg holds no term that has not decayed, so it stays accurate where dg is tiny. dbeta_i is also
// Y_i . N_i / beta_i, which is taken unless beta_i is all but 0: its terms do not cancel where keys repeat.
//
// The kernel works on transposes: a warp takes 16 channels of all 64 tokens. The sums over tokens are then products
// whose left operand is made in registers, and the warps share only P and Z. A block takes the channels of K in slices
// of D, one after another. For each, the dense products run first, a panel of V at a time; the next slice's operands
// for them arrive while the levels run, on mma.sync, which can skip the empty blocks.
#include <pullback/backends/cuda/kda/kda_gate_passes.cuh>
#include <pullback/backends/cuda/kit/product.cuh>

namespace pb::cuda::PB_PATH {
namespace {

constexpr int blocks = chunk_size / 16;

/// 16 channels of 16 tokens, and of all. A lane has two channels r, and in each half of a block two neighbouring
/// tokens.
using Block = WarpTile<16, 16>;
using Strip = WarpTile<16, chunk_size>;
using Square = Tile<chunk_size, chunk_size>;

/// How many threads start a copy. On Hopper a warp does, and each kind of copy has its own, so none holds up the rest.
template <int D>
constexpr int copiers = on_hopper ? 32 : 2 * D;

__device__ __forceinline__ bool is_copier(int kind) { return !on_hopper || warp_index() == kind; }

template <int D>
struct Parameters {
  Problem a;
  HeadMap<chunk_size, D> q, k;
  HeadMap<chunk_size, panel_size> d_o;
  union Decays {
    HeadMap<chunk_size, 2 * D> g;
    HeadMap<chunk_size, D> x;  ///< With a gate.
  } decays;
  Heads<const BFloat16> v;
  Heads<BFloat16> dq, dk;
  Heads<float> dg;
  BFloat16* dbeta;
  bool starts_empty;
  Gate gate;
  GateGradients gate_gradients;
};

/// The operands of the dense products, for one panel of V.
template <int D>
struct Dense {
  Tile<panel_size, D> s, ds;
  Square n, y, d_o;
};

/// For D = 64 this is all that a consumer card allows.
template <int D>
struct Memory {
  static constexpr int stages = D / panel_size;

  Dense<D> dense[stages];
  Tile<chunk_size, D> q, k;  ///< These three become their gradients.
  Tile<chunk_size, 2 * D> g;
  Square p, minus_z, beta_z;
  alignas(8) float beta[chunk_size], p_diagonal[chunk_size], dbeta[D / 16][chunk_size];
  float yn[chunk_size];      ///< Where beta is all but 0, it gives way to the sum for dbeta.
  float earlier[blocks][D];  ///< What dg gets from before each block.
  Slice slices[2];           ///< The current one and the next, for which the levels leave no registers.
  LoadBarrier<copiers<D>> dense_loaded[stages], rest_loaded;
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
  template <int D>
  __device__ __forceinline__ NearTerms(Memory<D>& shared, int block, const Block& q, const Block& k)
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

/// One warp's channels of one chunk.
template <int D>
class Channels {
 public:
  __device__ __forceinline__ Channels(Memory<D>& shared, float scale)
      : shared_(shared), scale_(scale), warp_(warp_index()) {}

  /// The dense products, over the panels of V. `arrive(panel)` gives one's operands, and `leave(panel)` follows their
  /// use. With `beta`, which comes with an item's first slice, P and Z are left in shared memory.
  template <class Arrive, class Leave>
  __device__ __forceinline__ void multiply(int panels, const float* beta, Arrive arrive, Leave leave) {
    constexpr int groups = D / panel_size;
    const bool makes_p = beta && warp_ < group_warps, makes_z = beta && warp_ / group_warps == groups - 1;
    Strip products[2 / groups];  // two warpgroups make one each
    Strip &p = products[0], &z = products[2 / groups - 1];
    const int row = 16 * (warp_ % group_warps), token = row + Strip::row(0);
    float rates[2] = {};
    if (on_hopper && makes_z) rates[0] = beta[token], rates[1] = beta[token + 8];  // early, where registers allow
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
      store(shared_.p, row, rounded(p));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float own = diagonal(p, r);
        if (Strip::col(0) == 0) shared_.p_diagonal[token + 8 * r] = own;
      }
      __syncwarp();
    }
    if (makes_z) {
      if (!on_hopper) rates[0] = beta[token], rates[1] = beta[token + 8];
      const float yn[2]{diagonal(z, 0), diagonal(z, 1)};
      store(shared_.minus_z, row, rounded(z));
      z.for_each([&](float& x, int r, int /*c*/) { x *= -rates[r]; });
      store(shared_.beta_z, row, rounded(z));
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (Strip::col(0) == 0) shared_.beta[token + 8 * r] = rates[r], shared_.yn[token + 8 * r] = yn[r];
      }
      __syncwarp();
    }
  }

  /// Overwrites q, k and g with their gradients, and leaves the warp's share of dbeta.
  __device__ __forceinline__ void differentiate() {
    lane_ = lane_index();  // only now, or addresses would be made early and fill the registers
    look_ahead();
#pragma unroll
    for (int block = blocks - 1; block >= 0; --block) finish_block(block);
  }

 private:
  __device__ __forceinline__ float& g_at(int block, int r, int c) const {
    const int lane = lane_;
    return reinterpret_cast<float*>(
        shared_.g.chunk_at(lane % 4 * 2 + c % 2, lane / 16, 16 * block + c / 2 * 8, 4 * warp_ + 2 * r))[lane / 4 % 4];
  }
  __device__ __forceinline__ float& earlier(int block, int r) const {
    return shared_.earlier[block][16 * warp_ + Block::row(r)];
  }
  __device__ __forceinline__ Block decays(int block) const {
    return make_block([&](int r, int c) { return fast_exp(g_at(block, r, c)); });
  }
  __device__ __forceinline__ Block block_of(Tile<chunk_size, D>& tile, int block) const {
    return widened(load_transposed<16>(tile, 16 * block, 16 * warp_));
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
    // Each exchange halves the values that a lane still has to sum over the channels.
    const bool odd = (threadIdx.x & 4) != 0, late = (threadIdx.x & 8) != 0;
    const auto fold = [](bool keeps_second, float first, float second, int distance) {
      return (keeps_second ? second : first) + __shfl_xor_sync(~0U, keeps_second ? first : second, distance);
    };
    const float sum = fold(late, fold(odd, dbeta[0], dbeta[1], 4), fold(odd, dbeta[2], dbeta[3], 4), 8);
    const float total = sum + __shfl_xor_sync(~0U, sum, 16);
    if (threadIdx.x % 32 < 16) shared_.dbeta[warp_][token + 8 * late + odd] = total;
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

  Memory<D>& shared_;
  float scale_;
  int warp_, lane_;
  Strip q_row_, k_row_, k_end_;  ///< S dO^T, S Y^T and dS' N^T
  /// Of a block that is not finished, k decayed to its end. Of one that is, k and q decayed from its start.
  Fragments<16> keys_[blocks], queries_[blocks];
  float total_[blocks][2], rest_[2] = {1, 1};  ///< The decay over each block, and over all that are finished.
  float state_term_[2], later_[2] = {};        ///< rowsum(S dS'), and what dg gets from the finished blocks.
};

/// The first slice of the first item that holds tokens, of those that this block takes from `item` on.
__device__ Slice find_slice(const Problem& a, unsigned item) {
  for (; item < a.items(); item += gridDim.x) {
    const int slot = static_cast<int>(item / a.heads);
    const Span sequence = a.chunks.owner(slot), chunk = Chunks::chunk_of(sequence, slot - sequence.slot);
    if (chunk.count > 0) {
      const int head = static_cast<int>(item % a.heads);
      return {item, head, head / a.group, 0, chunk, slot == sequence.slot};
    }
  }
  return {};
}

/// Y . v for one token, from global memory, since few tokens need it.
__device__ __forceinline__ float y_dot_v(const Problem& a, const Heads<const BFloat16>& v, const Slice& slice,
                                         int token) {
  const BFloat16* const values = v.at(slice.chunk.batch, slice.chunk.first + token, slice.head);
  float sum = 0;
#pragma unroll 2
  for (int first = 0; first < a.value_size; first += 8) {
    Panel& y = a.backward[a.passages_before(slice.item, first / panel_size)];
    const auto eight = Pack<BFloat16>::load(values + first);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto* const row = reinterpret_cast<const BFloat16*>(y.chunk_at(i, token / 8, first % panel_size, 0));
      sum = fmaf(convert<float>(row[token % 8]), eight[i], sum);
    }
  }
  return sum;
}

template <int D>
__global__ void __launch_bounds__(2 * D, 128 / D) differentiate(const __grid_constant__ Parameters<D> p) {
  constexpr int threads = 2 * D, stages = Memory<D>::stages;
  auto& shared = ptx::shared_memory<Memory<D>>();
  const Problem& a = p.a;
  // Calls `f(to, from)` for what a panel of V takes from the two passages.
  const auto for_passages = [&](const Slice& slice, int panel, auto f) {
    Dense<D>& dense = shared.dense[panel % stages];
    const Index tokens = a.passages_before(slice.item, panel), state = tokens + 1 + slice.channel / panel_size;
    f(dense.s, *reinterpret_cast<const SharedTile<panel_size, D>*>(a.forward + state));
    f(dense.ds, *reinterpret_cast<const SharedTile<panel_size, D>*>(a.backward + state));
    f(dense.n, a.forward[tokens]);
    f(dense.y, a.backward[tokens]);
  };
  const auto fetch_dense = [&](const Slice& slice, int panel) {
    if (!is_copier(panel % stages)) return;
    shared.dense_loaded[panel % stages].fetch([&](auto& copies) {
      for_passages(slice, panel, [&](auto& to, const auto& from) { load_image(to, from, copies); });
      load(shared.dense[panel % stages].d_o, p.d_o, slice.place(panel_size * panel), copies);
    });
  };
  // What has no room yet goes as far as the L2 cache.
  const auto look_ahead = [&](const Slice& slice) {
    if (slice.chunk.count == 0) return;
#pragma unroll
    for (int panel = 0; panel < stages; ++panel) {
      if (panel < a.value_panels) fetch_dense(slice, panel);
    }
#pragma unroll 1
    for (int panel = stages; is_copier(2) && panel < a.value_panels; ++panel) {
      for_passages(slice, panel, [](auto& /*to*/, const auto& from) { prefetch<copiers<D>>(from); });
      prefetch<copiers<D>>(p.d_o, slice.place(panel_size * panel));
    }
    if (!is_copier(3)) return;
    prefetch<copiers<D>>(*reinterpret_cast<const float(*)[chunk_size]>(a.scales + a.scales_before(slice.item)));
    prefetch<copiers<D>>(p.q, slice.key_place());
    prefetch<copiers<D>>(p.k, slice.key_place());
    p.gate ? prefetch<copiers<D>>(p.decays.x, slice.place(slice.channel))
           : prefetch<copiers<D>>(p.decays.g, slice.place(2 * slice.channel));
  };

  if (threadIdx.x < stages) shared.dense_loaded[threadIdx.x].init();
  if (threadIdx.x == 0) shared.rest_loaded.init();
  if (threadIdx.x == 0) shared.slices[0] = find_slice(a, blockIdx.x);
  __syncthreads();
  look_ahead(shared.slices[0]);
  for (unsigned n = 0; shared.slices[n % 2].chunk.count > 0; ++n) {
    const Slice& slice = shared.slices[n % 2];
    const int& count = slice.chunk.count;
    __syncthreads();
    if (is_copier(0)) {
      shared.rest_loaded.fetch([&](auto& copies) {
        load(shared.q, p.q, slice.key_place(), copies);
        load(shared.k, p.k, slice.key_place(), copies);
        if (!p.gate) load(shared.g, p.decays.g, slice.place(2 * slice.channel), copies);
      });
    }
    if (ptx::thread_in_block() == 32) {
      Slice next = slice;
      next.channel += D;
      shared.slices[(n + 1) % 2] = next.channel < a.key_size ? next : find_slice(a, slice.item + gridDim.x);
    }
    __syncwarp();
    GatePass<D> before{};                 // left unset, its registers would stay live round the loop
    constexpr bool has_room = on_hopper;  // mma.sync keeps both operands in registers
    if (has_room && p.gate) before.fetch(a, p.gate, slice);
    Channels<D> channels(shared, a.scale);
    const auto arrive = [&](int panel) -> Dense<D>& {
      const int stage = panel % stages, uses = (a.value_panels - stage + stages - 1) / stages;
      shared.dense_loaded[stage].wait(n * uses + panel / stages);
      if (count < chunk_size) clear_rows<threads>(count, shared.dense[stage].d_o);
      return shared.dense[stage];
    };
    const auto leave = [&](int panel) {
      if (panel + stages >= a.value_panels) return;
      __syncthreads();
      fetch_dense(slice, panel + stages);
    };
    channels.multiply(a.value_panels, slice.channel == 0 ? a.scales + a.scales_before(slice.item) : nullptr, arrive,
                      leave);
    if (!has_room && p.gate) before.fetch(a, p.gate, slice);
    if (p.gate) before.write_g(p.gate, shared.g);
    __syncthreads();
    look_ahead(shared.slices[(n + 1) % 2]);

    shared.rest_loaded.wait(n);
    if (count < chunk_size) clear_rows<threads>(count, shared.q, shared.k, shared.g);
    channels.differentiate();
    const int thread = static_cast<int>(ptx::thread_in_block());
    // There is nothing to decay: not even a rounding.
    if (slice.starts_sequence && p.starts_empty && thread % 32 < 16) {
      const int channel = thread / 32 * 16 + thread % 32;
      reinterpret_cast<float*>(shared.g.chunk_at(0, 0, 0, channel / 4))[channel % 4] = 0;
    }
    publish_stores();
    __syncthreads();

    GatePass<D> after{};
    if (p.gate) after.fetch(a, p.gate, slice);
    const auto write = [&]<class T>(const Heads<T>& to, auto& tile) {
      if (!to.data) return;
      constexpr int columns = sizeof(T) / 2;
      auto* first =
          reinterpret_cast<BFloat16*>(to.at(slice.chunk.batch, slice.chunk.first, slice.head) + slice.channel);
      store<threads>({first, to.token_stride * columns, count, (a.key_size - slice.channel) * columns}, tile);
    };
    write(p.dq, shared.q);
    write(p.dk, shared.k);
    write(p.dg, shared.g);
    if (const int token = thread; p.dbeta && token < count) {
      float sum = shared.yn[token];
      if (shared.beta[token] > 0x1p-20F) {
        sum = __fdividef(sum, shared.beta[token]);
      } else {
        if (slice.channel == 0) sum = y_dot_v(a, p.v, slice, token);
        for (const auto& share : shared.dbeta) sum += share[token];
        shared.yn[token] = sum;
      }
      const Index place =
          (Index{slice.chunk.batch} * a.chunks.tokens + slice.chunk.first + token) * a.heads + slice.head;
      if (slice.channel + D >= a.key_size) p.dbeta[place] = convert<BFloat16>(sum);
    }
    __syncwarp();
    if (p.gate) after.pull_back(a, p.gate, p.gate_gradients, shared.g, slice);
  }
}

template <int D>
void launch_slices(Stream stream, const Problem& a, const Tensors& t) {
  static_assert(sizeof(Memory<D>) * (128 / D) <= 226 << 10, "more shared memory than a processor has");
  using Decays = typename Parameters<D>::Decays;
  launch(differentiate<D>, {std::min<Index>(a.items(), sm_count() * (128 / D)), 2 * D, sizeof(Memory<D>)}, stream,
         {a,
          {t.q},
          {t.k},
          {t.d_o},
          t.gate ? Decays{.x = t.g} : Decays{.g = t.g},
          heads_of<const BFloat16>(t.v),
          heads_of<BFloat16>(t.dq),
          heads_of<BFloat16>(t.dk),
          t.gate ? Heads<float>() : heads_of<float>(t.dg),
          t.dbeta.data<BFloat16>(),
          t.starts_empty,
          t.gate,
          {t.gate ? heads_of<BFloat16>(t.dg) : Heads<BFloat16>(), t.dlogs.data<float>(), t.dbiases.data<float>()}});
}

}  // namespace
}  // namespace pb::cuda::PB_PATH

namespace pb::cuda::chunkwise {

template <>
void Kernels<PB_PATH::path>::make_gradients(Stream stream, const Problem& a, const Tensors& tensors) {
  constexpr int widest = PB_PATH::on_hopper ? 128 : 64;
  (a.key_panels % 2 == 0 ? PB_PATH::launch_slices<widest> : PB_PATH::launch_slices<64>)(stream, a, tensors);
}

}  // namespace pb::cuda::chunkwise
