// Flash attention on mma.sync (Dao, "FlashAttention-2"), for bf16.
//
// The three kernels have one form. A block of four warps keeps its rows in shared memory, and streams tiles of columns
// past them. Each warp owns a strip of the rows, so warps exchange nothing; it skips the tiles that its strip cannot
// see, and masks only those that it sees in part. Backward recomputes the scores twice, by query for dQ and by key for
// dK and dV: seven products in place of five, but no sums across blocks.
#include <pullback/backends/cuda/attention/attention.cuh>
#include <pullback/backends/cuda/kit/tile.cuh>

namespace pb::cuda {
namespace {

using Arguments = AttentionArguments<BFloat16>;

constexpr int warps = 4, threads = 32 * warps;

/// The `RowStatistics` of a tile of queries, in shared memory.
template <int Queries>
struct SharedStatistics {
  static_assert(RowStatistics::padding % Queries == 0);
  alignas(16) float lse2[Queries], delta[Queries];

  __device__ void load_async(const RowStatistics& from, int first) {
    const int i = 4 * static_cast<int>(ptx::thread_in_block());
    if (i >= Queries) return;
    ptx::copy_async(lse2 + i, from.lse2 + first + i, true);
    ptx::copy_async(delta + i, from.delta + first + i, true);
  }
};

/// A kernel's tiles: each warp has `Strip` rows, and meets `Step` columns at a time. A strip of 32 uses every fragment
/// of the columns twice, without which shared memory limits the tensor cores; it is taken wherever the registers allow.
template <int Dqk, int Dv, int Strip, int Step>
struct Tiling {
  static constexpr int strip = Strip, step = Step, rows = warps * Strip;

  using QkSum = WarpTile<strip, Dqk>;
  using VSum = WarpTile<strip, Dv>;

  struct Keys {
    SharedTile<step, Dqk> k;
    SharedTile<step, Dv> v;
  };
  struct Queries {
    SharedTile<step, Dqk> q;
    SharedTile<step, Dv> d_o;
    SharedStatistics<step> statistics;
  };
  struct ForwardMemory {
    SharedTile<rows, Dqk> q;
    Keys stages[2];
  };
  struct QueryMemory {
    SharedTile<rows, Dqk> q;
    SharedTile<rows, Dv> d_o;
    SharedStatistics<rows> statistics;
    Keys stages[2];
  };
  struct KeyMemory {
    SharedTile<rows, Dqk> k;
    SharedTile<rows, Dv> v;
    Queries stages[2];
  };
};

/// One block's view of the mask, and one warp's.
template <class Tiles>
struct Strip {
  const AttentionMask& mask;
  int offset, first;  ///< The warp's first row: in the block's tile, and in the tensor.
  TokenRange walk;    ///< The columns that the block visits.
  TokenRange seen_by_any, seen_by_all;

  __device__ Strip(const AttentionMask& mask, int block_first)
      : mask(mask),
        offset(warp_index() * Tiles::strip),
        first(block_first + offset),
        walk(mask.seen_by_any(block_first, Tiles::rows).aligned(Tiles::step)),
        seen_by_any(mask.seen_by_any(first, Tiles::strip)),
        seen_by_all(mask.seen_by_all(first, Tiles::strip)) {}

  __device__ bool sees(int column) const { return (seen_by_any & TokenRange{column, column + Tiles::step}).size() > 0; }

  /// The strip's rows of `rows` times the tile `columns`, which starts at `column`; -inf where hidden.
  template <class RowTile, class ColumnTile>
  __device__ __forceinline__ auto scores(RowTile& rows, ColumnTile& columns, int column) const {
    auto s = dot_rows<Tiles::strip>(rows, offset, columns);
    if (seen_by_all.contains(TokenRange{column, column + Tiles::step})) return s;
#pragma unroll
    for (int r = 0; r < s.lane_rows; ++r) {
      const TokenRange seen = mask.seen_by(first + s.row(r));
      const int origin = column + s.col(0);  // measured from it, the lane's columns are constants
      const TokenRange nearby{seen.begin - origin, seen.end - origin};
#pragma unroll
      for (int c = 0; c < s.lane_cols; ++c) s.at[r][c] = nearby.contains(s.col(c) - s.col(0)) ? s.at[r][c] : -INFINITY;
    }
    return s;
  }
};

/// Calls `use(stage, first key)` for each tile of keys and values that the warp's queries see.
template <class Tiles, class Use>
__device__ __forceinline__ void for_each_key_tile(const Arguments& a, TileOrder::Job job, const Strip<Tiles>& strip,
                                                  typename Tiles::Keys (&stages)[2], Use use) {
  const auto k = rows_of(a.k, job.batch, job.head / a.group, a.by_query.real_cols(), a.qk_size);
  const auto v = rows_of(a.v, job.batch, job.head / a.group, a.by_query.real_cols(), a.v_size);
  const auto load = [&](auto& stage, int key) {
    stage.k.template load_async<threads>(k.from(key));
    stage.v.template load_async<threads>(v.from(key));
  };
  double_buffer(stages, strip.walk.begin, strip.walk.end, Tiles::step, load, [&](auto& stage, int key) {
    if (strip.sees(key)) use(stage, key);
  });
}

template <class Tiles>
__global__ void __launch_bounds__(threads) attend(const __grid_constant__ Arguments a, const TileOrder order) {
  auto& shared = ptx::shared_memory<typename Tiles::ForwardMemory>();
  const TileOrder::Job job = order.job(static_cast<int>(blockIdx.x));
  const int queries = a.by_query.rows;
  shared.q.template load_async<threads>(rows_of(a.q, job.batch, job.head, queries, a.qk_size).from(job.first));
  const Strip<Tiles> strip(a.by_query, job.first);

  using Output = typename Tiles::VSum;
  Output o;
  OnlineSoftmax<Output::lanes_per_row> softmax[Output::lane_rows];
  float factor[Output::lane_rows];
  for_each_key_tile(a, job, strip, shared.stages, [&](auto& stage, int key) {
    auto p = strip.scores(shared.q, stage.k, key);
    bool rescales = false;
#pragma unroll
    for (int r = 0; r < Output::lane_rows; ++r) {
      factor[r] = softmax[r].rescale(p.at[r], a.scale2);
      rescales |= factor[r] != 1;
    }
    if (__any_sync(~0U, rescales)) o.scale_rows(factor);
#pragma unroll
    for (int r = 0; r < Output::lane_rows; ++r) softmax[r].weigh(p.at[r], a.scale2);
    add_product(o, p, stage.v);
  });

#pragma unroll
  for (int r = 0; r < Output::lane_rows; ++r) {
    const auto [normalizer, lse] = softmax[r].finish();
    const int query = strip.first + o.row(r);
    if (o.col(0) == 0 && query < queries) a.lse_of(job.batch, job.head)[query] = lse;
    factor[r] = normalizer;
  }
  o.scale_rows(factor);
  store(rows_of(a.o, job.batch, job.head, queries, a.v_size).from(strip.first), o, shared.q, strip.offset);
}

template <class Tiles>
__global__ void __launch_bounds__(threads) query_gradient(const __grid_constant__ Arguments a, const TileOrder order) {
  auto& shared = ptx::shared_memory<typename Tiles::QueryMemory>();
  const TileOrder::Job job = order.job(static_cast<int>(blockIdx.x));
  const int queries = a.by_query.real_rows();
  shared.q.template load_async<threads>(rows_of(a.q, job.batch, job.head, queries, a.qk_size).from(job.first));
  shared.d_o.template load_async<threads>(rows_of(a.d_o, job.batch, job.head, queries, a.v_size).from(job.first));
  shared.statistics.load_async(a.statistics_of(job.batch, job.head), job.first);
  const Strip<Tiles> strip(a.by_query, job.first);

  typename Tiles::QkSum dq;
  for_each_key_tile(a, job, strip, shared.stages, [&](auto& stage, int key) {
    auto p = strip.scores(shared.q, stage.k, key);
    const float *lse2 = shared.statistics.lse2 + strip.offset, *delta = shared.statistics.delta + strip.offset;
    p.for_each([&](float& x, int r, int /*c*/) { x = softmax_weight(x, a.scale2, lse2[p.row(r)]); });
    auto ds = dot_rows<Tiles::strip>(shared.d_o, strip.offset, stage.v);
    ds.for_each([&](float& x, int r, int c) { x = p.at[r][c] * (x - delta[p.row(r)]); });
    add_product(dq, ds, stage.k);
  });

  dq.scale(a.scale);
  store(rows_of(a.dq, job.batch, job.head, a.by_query.rows, a.qk_size).from(strip.first), dq, shared.q, strip.offset);
}

/// Rows are keys here, so p and ds are the transposes of P and dS, and lse and delta vary by column.
template <class Tiles, bool Dk, bool Dv>
__global__ void __launch_bounds__(threads) key_gradients(const __grid_constant__ Arguments a, const TileOrder order) {
  auto& shared = ptx::shared_memory<typename Tiles::KeyMemory>();
  const TileOrder::Job job = order.job(static_cast<int>(blockIdx.x));
  const int keys = a.by_key.rows, real_keys = a.by_key.real_rows(), queries = a.by_key.real_cols();
  shared.k.template load_async<threads>(rows_of(a.k, job.batch, job.head, real_keys, a.qk_size).from(job.first));
  if (Dk) shared.v.template load_async<threads>(rows_of(a.v, job.batch, job.head, real_keys, a.v_size).from(job.first));
  const Strip<Tiles> strip(a.by_key, job.first);

  typename Tiles::QkSum dk;
  typename Tiles::VSum dv;
  for (int head = job.head * a.group; head < (job.head + 1) * a.group; ++head) {
    const auto q = rows_of(a.q, job.batch, head, queries, a.qk_size),
               d_o = rows_of(a.d_o, job.batch, head, queries, a.v_size);
    const RowStatistics statistics = a.statistics_of(job.batch, head);
    const auto load = [&](auto& stage, int query) {
      stage.q.template load_async<threads>(q.from(query));
      stage.d_o.template load_async<threads>(d_o.from(query));
      stage.statistics.load_async(statistics, query);
    };
    double_buffer(shared.stages, strip.walk.begin, strip.walk.end, Tiles::step, load, [&](auto& stage, int query) {
      if (!strip.sees(query)) return;
      auto p = strip.scores(shared.k, stage.q, query);
      p.for_each([&](float& x, int /*r*/, int c) { x = softmax_weight(x, a.scale2, stage.statistics.lse2[p.col(c)]); });
      if (!Dk) return add_product(dv, p, stage.d_o);
      auto ds = dot_rows<Tiles::strip>(shared.v, strip.offset, stage.d_o);
      ds.for_each([&](float& x, int r, int c) { x = p.at[r][c] * (x - stage.statistics.delta[p.col(c)]); });
      if (Dv) add_product(dv, p, stage.d_o);
      add_product(dk, ds, stage.q);
    });
  }

  dk.scale(a.scale);
  if (Dk && a.dk.data)
    store(rows_of(a.dk, job.batch, job.head, keys, a.qk_size).from(strip.first), dk, shared.k, strip.offset);
  if (Dv && a.dv.data)
    store(rows_of(a.dv, job.batch, job.head, keys, a.v_size).from(strip.first), dv, shared.v, strip.offset);
}

template <class Memory>
void launch_tiles(void (*kernel)(Arguments, TileOrder), Stream stream, const Arguments& a, const TileOrder& order) {
  launch(kernel, {order.jobs(), threads, sizeof(Memory)}, stream, a, order);
}

/// Calls `f.operator()<Forward, ByQuery, ByKey>()` with the tilings of the three kernels.
template <class F>
void with_tilings(const Arguments& a, const F& f) {
  if (const int size = HeadTiles::fitting(a.qk_size, a.v_size).qk; size == 64) {
    f.template operator()<Tiling<64, 64, 32, 64>, Tiling<64, 64, 32, 64>, Tiling<64, 64, 32, 32>>();
  } else if (size == 128) {
    f.template operator()<Tiling<128, 128, 32, 48>, Tiling<128, 128, 16, 64>, Tiling<128, 128, 16, 64>>();
  } else if (size == 192) {
    f.template operator()<Tiling<192, 128, 32, 32>, Tiling<192, 128, 16, 32>, Tiling<192, 128, 16, 32>>();
  } else {
    f.template operator()<Tiling<256, 256, 16, 32>, Tiling<256, 256, 16, 16>, Tiling<256, 256, 16, 16>>();
  }
}

}  // namespace

void attention_sm80(Stream stream, const Arguments& a) {
  with_tilings(a, [&]<class Forward, class ByQuery, class ByKey>() {
    launch_tiles<typename Forward::ForwardMemory>(attend<Forward>, stream, a, TileOrder::of_queries(a, Forward::rows));
  });
}

void attention_sm80_vjp(Stream stream, const Arguments& a) {
  with_tilings(a, [&]<class Forward, class ByQuery, class ByKey>() {
    if (a.dq.data) {
      launch_tiles<typename ByQuery::QueryMemory>(query_gradient<ByQuery>, stream, a,
                                                  TileOrder::of_queries(a, ByQuery::rows));
    }
    const auto by_key = [&](auto kernel) {
      launch_tiles<typename ByKey::KeyMemory>(kernel, stream, a, TileOrder::of_keys(a, ByKey::rows));
    };
    if constexpr (sizeof(typename ByKey::QkSum) + sizeof(typename ByKey::VSum) <= 192 * sizeof(float)) {  // registers
      if (a.dk.data || a.dv.data) by_key(key_gradients<ByKey, true, true>);
    } else {
      if (a.dk.data) by_key(key_gradients<ByKey, true, false>);
      if (a.dv.data) by_key(key_gradients<ByKey, false, true>);
    }
  });
}

}  // namespace pb::cuda
