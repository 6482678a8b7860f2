// `nsa_select` on tensor cores.
//
// A block takes 64 queries, and walks over their pooled keys twice: for each head's denominator, and then for the
// importances. Each tile of keys meets the heads of the group in turn, so their sum stays in one lane's registers, and
// is the same arithmetic in every column. Each row of it is then merged into that query's list of the best so far.
#include <pullback/backends/cuda/nsa/block_means.h>

#include <pullback/backends/cuda/kit/online_softmax.cuh>
#include <pullback/backends/cuda/kit/product.cuh>
#include <pullback/backends/cuda/kit/row_mask.cuh>
#include <pullback/backends/cuda/nsa/nsa_fused.cuh>

namespace pb::cuda::PB_PATH {
namespace {

constexpr int queries = 64, step = 128, q_stages = on_hopper ? 2 : 1;

struct Query {
  TokenRange pooled;  ///< The keys that it sees, of which the first is block 0 of its sequence.
  int begun;          ///< Its own block, plus 1.
};

template <int D>
struct Parameters {
  TileMap<queries, D> q;
  TileMap<step, D> pooled;
  NsaBlocks blocks;
  int batches, heads, group, top_k, init_blocks, local_blocks;
  float scale2;
  int* block_idx;

  /// The slots that are left when all forced blocks exist; before that, no other block does.
  __device__ int room() const { return top_k - init_blocks - local_blocks; }
  __device__ TokenRange candidates(Query query) const {
    return query.pooled & TokenRange{query.pooled.begin + init_blocks, query.pooled.begin + query.begun - local_blocks};
  }
};

/// A place in a query's list of blocks, which falls in importance.
struct alignas(8) Choice {
  unsigned level;  ///< Rises with the importance, of which it keeps 17 significant bits; 0 if the place is empty.
  int block;
};

/// Merges a query's importances in one tile with its `old` list, for the four lanes that hold them. Their blocks come
/// after all old ones, so a tie leaves them behind.
__device__ __forceinline__ void merge(Choice* merged, const Choice* old, int room, const float (&importances)[step / 4],
                                      unsigned candidates, int first_block) {
  // A key is a level and then a column, so it is unique. With its complement, one instruction takes both the distance
  // below the last key taken, which wraps round for those above it, and the minimum.
  unsigned complements[step / 4];
  const unsigned last_column = step - 1 - lane_index() % 4 * 2;
#pragma unroll
  for (int c = 0; c < step / 4; ++c) {
    const unsigned level = __float_as_uint(fmaxf(importances[c], 0)) / step + 1;  // NaN counts as 0
    complements[c] = (candidates >> c & 1) != 0 ? ~(level * step + last_column - (c / 2 * 8 + c % 2)) : ~0U;
  }
  unsigned taken = 1U << 31;
  for (int i = 0; i < room; ++i) {
    unsigned distance[2]{taken - 1, taken - 1};
#pragma unroll
    for (int c = 0; c < step / 4; ++c) distance[c % 2] = __viaddmin_u32(complements[c], taken, distance[c % 2]);
    unsigned least = std::min(distance[0], distance[1]);
    least = std::min(least, __shfl_xor_sync(~0U, least, 1));
    least = std::min(least, __shfl_xor_sync(~0U, least, 2));
    const unsigned key = taken - 1 - least;
    const Choice kept = *old;
    const bool is_better = key / step > kept.level;
    const Choice best = is_better ? Choice{key / step, first_block + static_cast<int>(~key % step)} : kept;
    if (threadIdx.x % 4 == 0) merged[i] = best;
    taken = is_better ? key : taken;
    old += is_better ? 0 : 1;
  }
  __syncwarp();
}

template <int D>
struct Memory {
  Tile<step, D> pooled;
  Tile<queries, D> q[q_stages];
  Choice choices[2][queries][32 + 1];             ///< Each tile reads one, and writes the other.
  float2 softmax[most_selecting_heads][queries];  ///< The shift and the total.
  Query rows[queries];
  LoadBarrier<group_threads> pooled_loaded, q_loaded[q_stages];
};

/// The forced and the chosen blocks in rising order, and then -1.
template <int D>
__device__ void write_row(const Parameters<D>& p, int* to, int begun, Choice choice) {
  const int lane = lane_index();
  const bool chosen = lane < p.room() && choice.level > 0;
  int rank = 0;
  for (int other = 0; other < p.room(); ++other) {
    rank += __shfl_sync(~0U, chosen ? choice.block : INT32_MAX, other) < choice.block ? 1 : 0;
  }
  const int first = std::min(p.init_blocks, begun), middle = __popc(__ballot_sync(~0U, chosen));
  const int local = std::max(begun - p.local_blocks, first) + lane - first - middle;
  if (chosen) to[first + rank] = choice.block;
  if (lane < first) to[lane] = lane;
  if (lane >= first + middle && lane < p.top_k) to[lane] = local < begun ? local : -1;
  __syncwarp();
}

template <int D>
__global__ void __launch_bounds__(group_threads, 2) choose_blocks(const __grid_constant__ Parameters<D> p) {
  auto& shared = ptx::shared_memory<Memory<D>>();
  const int warp = warp_index(), lane = lane_index(), row = 16 * warp;
  const int number = static_cast<int>(gridDim.x - 1 - blockIdx.x);  // the longest first
  const int head = number % p.heads, batch = number / p.heads % p.batches,
            first = number / p.heads / p.batches * queries;
  const int count = std::min(+queries, p.blocks.tokens - first);
  if (threadIdx.x == 0) {
    shared.pooled_loaded.init();
    for (auto& loaded : shared.q_loaded) loaded.init();
  }
  if (threadIdx.x < queries) {
    const TokenRange history = p.blocks.history(first + static_cast<int>(threadIdx.x));
    shared.rows[threadIdx.x] = {p.blocks.pooled(history), p.blocks.begun(history)};
  }
  for (int i = 0; i < 16; ++i) shared.choices[0][row + i][lane] = {};
  for (int i = lane; i < 16 * p.group; i += 32) shared.softmax[i / 16][row + i % 16] = {-FLT_MAX, 0};
  __syncthreads();

  const TokenRange walk{__shfl_sync(~0U, shared.rows[0].pooled.begin, 0),
                        __shfl_sync(~0U, shared.rows[count - 1].pooled.end, 0)};
  const int tiles = p.room() > 0 && walk.size() > p.init_blocks ? (walk.size() + step - 1) / step : 0;
  const auto fetch_pooled = [&](int n) {
    if (n >= 2 * tiles) return;
    const Place at{batch, walk.begin + (n < tiles ? n : n - tiles) * step, head};
    shared.pooled_loaded.fetch([&](auto& copies) { load(shared.pooled, p.pooled, at, copies); });
  };
  const auto fetch_q = [&](int n) {
    if (n >= 2 * tiles * p.group) return;
    shared.q_loaded[n % q_stages].fetch(
        [&](auto& copies) { load(shared.q[n % q_stages], p.q, {batch, first, head * p.group + n % p.group}, copies); });
  };
  fetch_pooled(0);
  for (int n = 0; n < q_stages; ++n) fetch_q(n);

  using Scores = WarpTile<16, step>;
  const auto scores_of = [&](int tile, int member) {
    const int n = tile * p.group + member;
    const bool is_last = member == p.group - 1;
    Scores s;
    if (on_hopper) shared.pooled_loaded.wait(tile);
    shared.q_loaded[n % q_stages].wait(n / q_stages);
    if constexpr (on_hopper) {
      start_product(s, view(shared.q[n % q_stages]), view(shared.pooled).transposed());
      finish<0>(s);
    } else {  // the queries go to registers, so that their one stage is filled again during the product
      const Fragments<D> q = load_rows(shared.q[0], row);
      __syncthreads();
      fetch_q(n + 1);
      shared.pooled_loaded.wait(tile);
      start_product(s, q, view(shared.pooled).transposed());
    }
    if (on_hopper || is_last) __syncthreads();
    if (is_last) fetch_pooled(tile + 1);
    if (on_hopper) fetch_q(n + q_stages);
    return s;
  };

  const RowMask mask(shared.rows[row + Scores::row(0)].pooled, shared.rows[row + Scores::row(1)].pooled);
  for (int tile = 0; tile < tiles; ++tile) {
    for (int member = 0; member < p.group; ++member) {
      Scores s = scores_of(tile, member);
      mask.hide(s, walk.begin + tile * step);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float2& kept = shared.softmax[member][row + s.row(r)];
        const float2 old = kept;
        float largest = -INFINITY, total = 0;
#pragma unroll
        for (const float x : s.at[r]) largest = fmaxf(largest, x);
        const float shift = fmaxf(old.x, warp_reduce<Max, 4>(largest) * p.scale2);
#pragma unroll
        for (const float x : s.at[r]) total += softmax_weight(x, p.scale2, shift);
        total = fmaf(old.y, fast_exp2(old.x - shift), warp_reduce<Sum, 4>(total));
        __syncwarp();
        if (lane % 4 == 0) kept = {shift, total};
      }
      __syncwarp();
    }
  }

  for (int tile = 0; tile < tiles; ++tile) {
    Scores sum;
    for (int member = 0; member < p.group; ++member) {
      Scores s = scores_of(tiles + tile, member);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float2 kept = shared.softmax[member][row + s.row(r)];
        const float lse2 = kept.x + __log2f(kept.y);
#pragma unroll
        for (int c = 0; c < s.lane_cols; ++c) sum.at[r][c] += softmax_weight(s.at[r][c], p.scale2, lse2);
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = row + sum.row(r), key = walk.begin + tile * step;
      const auto [begin, end] = p.candidates(shared.rows[query]);
      merge(shared.choices[(tile + 1) % 2][query], shared.choices[tile % 2][query], p.room(), sum.at[r],
            lane_columns_before(end - key) & ~lane_columns_before(begin - key), key - shared.rows[query].pooled.begin);
    }
  }

  for (int query = row; query < std::min(row + 16, count); ++query) {
    int* to = p.block_idx + ((Index{batch} * p.blocks.tokens + first + query) * p.heads + head) * p.top_k;
    write_row(p, to, shared.rows[query].begun, lane < p.room() ? shared.choices[tiles % 2][query][lane] : Choice{});
  }
}

template <int D>
void run(Stream stream, ops::NsaSelect& op, const Tensor& q) {
  const auto narrow = [](Index value) { return static_cast<int>(value); };
  const NsaBlocks blocks = NsaBlocks::of(op);
  const Tensor pooled = tile_wide(block_means(stream, op.kc, blocks, DType::bf16));
  const Index batches = q.size(0), heads = pooled.size(2);
  launch(choose_blocks<D>, {batches * heads * ceil_div(q.size(1), queries), group_threads, sizeof(Memory<D>)}, stream,
         {.q = {q},
          .pooled = {pooled},
          .blocks = blocks,
          .batches = narrow(batches),
          .heads = narrow(heads),
          .group = narrow(q.size(2) / heads),
          .top_k = narrow(op.top_k),
          .init_blocks = narrow(op.init_blocks),
          .local_blocks = narrow(op.local_blocks),
          .scale2 = static_cast<float>(op.score_scale() * std::numbers::log2e),
          .block_idx = op.block_idx.data<int>()});
}

}  // namespace
}  // namespace pb::cuda::PB_PATH

namespace pb::cuda {

template <>
void nsa_select_fused<PB_PATH::path>(Stream stream, ops::NsaSelect& op) {
  const Tensor q = fills_tiles(op.q) && is_mappable(op.q) ? op.q : tile_wide(op.q);
  (q.size(3) == 64 ? PB_PATH::run<64> : PB_PATH::run<128>)(stream, op, q);
}

}  // namespace pb::cuda
