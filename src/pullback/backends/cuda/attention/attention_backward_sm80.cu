// Attention's backward on mma.sync. It recomputes the scores twice, by query for dQ and by key for dK and dV: seven
// products in place of five, but no sums across blocks. Where the registers cannot hold both, dK and dV take a pass
// each.
#include <pullback/backends/cuda/kit/sum.h>

#include <pullback/backends/cuda/attention/attention_sm80.cuh>

namespace pb::cuda {
namespace sm80 {
namespace {

/// The `RowStatistics` of a tile of queries, in shared memory.
template <int Queries>
struct SharedStatistics {
  static_assert(Queries <= RowStatistics::padding);
  alignas(16) float lse2[Queries], delta[Queries];

  __device__ void load_async(const RowStatistics& from, int first) {
    const int i = 4 * static_cast<int>(ptx::thread_in_block());
    if (i >= Queries) return;
    ptx::copy_async(lse2 + i, from.lse2 + first + i, true);
    ptx::copy_async(delta + i, from.delta + first + i, true);
  }
};

template <class T>
struct QueryMemory {
  HeadTile<T::rows, T::qk_size> q;
  HeadTile<T::rows, T::v_size> d_o;
  typename T::Columns keys[T::stages];
  SharedStatistics<T::rows> statistics;
};

template <class T, Edits E>
__global__ void __launch_bounds__(threads, 2)
    query_gradient(const __grid_constant__ Arguments a, const TileOrder order) {
  auto& shared = ptx::shared_memory<QueryMemory<T>>();
  const TileOrder::Job job = order.job(static_cast<int>(blockIdx.x));
  const int queries = a.by_query.real_rows();
  shared.q.load(a.q, {job.batch, job.first, job.head}, queries, a.qk_size);
  shared.d_o.load(a.d_o, {job.batch, job.first, job.head}, queries, a.v_size);
  shared.statistics.load_async(a.statistics_of(job.batch, job.head), job.first);
  const Reach reach = Reach::of<T>(a.by_query, job.first);
  Strip<T> strip{a.by_query, reach};
  strip.hold(shared.q);
  const int kv_head = job.head / a.group;

  WarpTile<T::strip, T::qk_size> dq;
  const auto use = [&](int stage, int key, auto halfway) {
    const ScoreTile<false, E> tile{a, job.batch, job.head, reach.first, key};
    const float *lse2 = shared.statistics.lse2 + strip.offset(), *delta = shared.statistics.delta + strip.offset();
    typename Strip<T>::Scores ds;
    const auto find_dp = [&] { start_product(ds, shared.d_o.matrix(), shared.keys[stage].v.matrix().transposed()); };
    if (T::stages == 1) find_dp();
    halfway();
    auto p = strip.scores(tile, shared.q, shared.keys[stage].qk);
    p.for_each([&](float& x, int r, int /*c*/) { x = softmax_weight(x, a.scale2, lse2[p.row(r)]); });
    if (T::stages == 2) find_dp();  // under the exponentials
    tile.drop(p, ds);
    ds.for_each([&](float& x, int r, int c) { x = fabsf(p.at[r][c]) * (x - delta[p.row(r)]); });
    start_adding(dq, ds, shared.keys[stage].qk.matrix());
  };
  strip.for_each_tile(
      [&](int stage, int key) { shared.keys[stage].v.load(a.v, {job.batch, key, kv_head}, reach.columns, a.v_size); },
      [&](int stage, int key) { shared.keys[stage].qk.load(a.k, {job.batch, key, kv_head}, reach.columns, a.qk_size); },
      use);

  dq.scale(a.scale);
  cuda::store(rows_of(a.dq, job.batch, job.head, a.by_query.rows, a.qk_size).from(reach.first), dq, shared.q,
              strip.offset());
}

template <class T, bool Dk>
struct KeyMemory {
  HeadTile<T::rows, T::qk_size> k;
  typename T::Columns queries[T::stages];
  SharedStatistics<T::step> statistics[T::stages];
  Reaches reaches;
  std::conditional_t<Dk, HeadTile<T::rows, T::v_size>, char> v;
};

/// Where a group of query heads is split among `count` blocks, their shares: [B, Tk, Hkv, count, D].
struct Parts {
  int count;
  float *dk, *dv;
};

/// Rows are keys here, so p and ds are the transposes of P and dS, and lse and delta vary by column. dK alone ends on
/// Q, so it loads dO early, and dV alone the other way round.
template <class T, bool Dk, bool Dv, Edits E>
__global__ void __launch_bounds__(threads, 2)
    key_gradients(const __grid_constant__ Arguments a, const TileOrder order, const Parts parts) {
  static_assert(T::stages == 2 || Dk != Dv);
  auto& shared = ptx::shared_memory<KeyMemory<T, Dk>>();
  const TileOrder::Job job = order.job(static_cast<int>(blockIdx.x));
  const int keys = a.by_key.rows, real_keys = a.by_key.real_rows();
  shared.k.load(a.k, {job.batch, job.first, job.head / parts.count}, real_keys, a.qk_size);
  if constexpr (Dk) shared.v.load(a.v, {job.batch, job.first, job.head / parts.count}, real_keys, a.v_size);
  const Reach& reach = shared.reaches.keep(Reach::of<T>(a.by_key, job.first));
  Strip<T> strip{a.by_key, reach};
  strip.hold(shared.k);

  WarpTile<T::strip, T::qk_size> dk;
  WarpTile<T::strip, T::v_size> dv;
  const int heads = a.group / parts.count;
  for (int head = job.head * heads; head < (job.head + 1) * heads; ++head) {
    const auto load_q = [&](int stage, int query) {
      shared.queries[stage].qk.load(a.q, {job.batch, query, head}, reach.columns, a.qk_size);
      shared.statistics[stage].load_async(a.statistics_of(job.batch, head), query);
    };
    const auto load_d_o = [&](int stage, int query) {
      shared.queries[stage].v.load(a.d_o, {job.batch, query, head}, reach.columns, a.v_size);
    };
    const auto use = [&](int stage, int query, auto halfway) {
      const ScoreTile<true, E> tile{a, job.batch, head, reach.first, query};
      auto& columns = shared.queries[stage];
      const auto& statistics = shared.statistics[stage];
      typename Strip<T>::Scores ds;
      if constexpr (!Dv) {
        start_product(ds, shared.v.matrix(), columns.v.matrix().transposed());
        halfway();
      }
      auto p = strip.scores(tile, shared.k, columns.qk);
      p.for_each([&](float& x, int /*r*/, int c) { x = softmax_weight(x, a.scale2, statistics.lse2[p.col(c)]); });
      if constexpr (!Dk) halfway();
      if constexpr (Dk && Dv) start_product(ds, shared.v.matrix(), columns.v.matrix().transposed());
      tile.drop(p, ds);
      ds.for_each([&](float& x, int r, int c) { x = fabsf(p.at[r][c]) * (x - statistics.delta[p.col(c)]); });
      if (Dv && tile.drops()) p.for_each([](float& x, int /*r*/, int /*c*/) { x = x < 0 ? 0 : x; });
      if constexpr (Dv) start_adding(dv, p, columns.v.matrix());
      if constexpr (Dk) start_adding(dk, ds, columns.qk.matrix());
    };
    if constexpr (Dv) {
      strip.for_each_tile(load_q, load_d_o, use);
    } else {
      strip.for_each_tile(load_d_o, load_q, use);
    }
  }

  const auto write = [&](const Heads<BFloat16>& to, float* shares, int channels, auto& sum, float scale) {
    sum.scale(scale);
    if (shares) {
      const Index stride = Index{a.kv_heads} * parts.count * channels;
      shares += (Index{job.batch} * keys + reach.first + sum.row(0)) * stride + job.head * channels + sum.col(0);
      const int rows = keys - reach.first - sum.row(0);
      sum.for_each([&](float x, int r, int c) {
        if (c % 2 == 0 && 8 * r < rows && 4 * c < channels)
          *reinterpret_cast<float2*>(shares + 8 * r * stride + 4 * c) = {x, sum.at[r][c | 1]};
      });
    } else if (to.data) {
      cuda::store(rows_of(to, job.batch, job.head, keys, channels).from(reach.first), sum, shared.k, strip.offset());
    }
  };
  if (Dk) write(a.dk, parts.dk, a.qk_size, dk, a.scale);
  if (Dv) write(a.dv, parts.dv, a.v_size, dv, a.dropout.scale());
}

template <bool Dk, bool Dv, Edits E, class... Tilings>
void run_by_key(Stream stream, const Arguments& a) {
  if (!(Dk && a.dk.data) && !(Dv && a.dv.data)) return;
  with_tiling<Tilings...>(a, [&]<class T>() {
    const int parts = parts_of_a_group(a, T::rows, Index{2} * sm_count());
    const auto room = [&](bool is_wanted, int channels) -> Buffer {
      const Shape shape{Index{a.batches} * a.by_key.rows * a.kv_heads, parts, channels};
      return is_wanted && parts > 1 ? empty(shape, {DType::fp32, Device::cuda}) : Tensor();
    };
    const Buffer dk = room(Dk && a.dk.data, a.qk_size), dv = room(Dv && a.dv.data, a.v_size);
    const TileOrder order = TileOrder::of_keys(a, T::rows, parts);
    launch(key_gradients<T, Dk, Dv, instance_for(E, T::qk_size)>, {order.jobs(), threads, sizeof(KeyMemory<T, Dk>)},
           stream, a, order, {parts, dk.data<float>(), dv.data<float>()});
    for (const auto& [to, from] : {std::pair{a.dk.data, dk}, {a.dv.data, dv}}) {
      if (!from.defined()) continue;
      sum_into(stream, borrow(to, {from.size(0), from.size(2)}, {DType::bf16, Device::cuda}), from,
               {from.shape(), {1}});
    }
  });
}

template <Edits E>
void run(Stream stream, const Arguments& a) {
  constexpr int step = E == Edits::all ? 48 : 64;  // as the registers allow
  using Wide = Tiling<192, 192, 16, 64, 1, 64>;
  using Widest = Tiling<256, 256, 16, 32, 1, 128>;
  if (a.dq.data) {
    with_tiling<Tiling<32, 32, 32, 64>, Tiling<64, 64, 32, step>, Tiling<96, 96, 16, 64>, Tiling<128, 128, 16, 64>,
                Tiling<192, 128, 16, 64, 1>, Wide, Widest>(a, [&]<class T>() {
      const TileOrder order = TileOrder::of_queries(a, T::rows);
      launch(query_gradient<T, instance_for(E, T::qk_size)>, {order.jobs(), threads, sizeof(QueryMemory<T>)}, stream, a,
             order);
    });
  }
  if (a.qk_size <= 192 && a.v_size <= 128) {
    return run_by_key<true, true, E, Tiling<32, 32, 32, step>,
                      std::conditional_t<E == Edits::all, Tiling<64, 64, 16, 64>, Tiling<64, 64, 32, 32>>,
                      Tiling<96, 96, 16, 64>, Tiling<128, 128, 16, 48>,
                      Tiling<192, 128, 16, E != Edits::none ? 16 : 32>>(stream, a);
  }
  run_by_key<true, false, E, Wide, Widest>(stream, a);
  run_by_key<false, true, E, Tiling<192, 192, 16, 96, 1>, Tiling<256, 256, 16, 64, 1>>(stream, a);
}

}  // namespace
}  // namespace sm80

void attention_sm80_vjp(Stream stream, const sm80::Arguments& a) {
  with_edits(a, [&]<Edits E>() { sm80::run<E>(stream, a); });
}

}  // namespace pb::cuda
