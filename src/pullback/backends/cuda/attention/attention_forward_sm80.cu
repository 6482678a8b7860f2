// Attention's forward on mma.sync.
#include <pullback/backends/cuda/attention/attention_sm80.cuh>
#include <pullback/backends/cuda/attention/output_gate.cuh>

namespace pb::cuda {
namespace sm80 {
namespace {

template <class T>
struct Memory {
  HeadTile<T::rows, T::qk_size> q;
  typename T::Columns keys[T::stages];
  Reaches reaches;
};

template <class T, Edits E, bool Gated = false>
__global__ void __launch_bounds__(threads) attend(const __grid_constant__ Arguments a, const TileOrder order) {
  auto& shared = ptx::shared_memory<Memory<T>>();
  const TileOrder::Job job = order.job(static_cast<int>(blockIdx.x));
  const int queries = a.by_query.rows;
  shared.q.load(a.q, {job.batch, job.first, job.head}, queries, a.qk_size);
  const Reach& reach = shared.reaches.keep(Reach::of<T>(a.by_query, job.first));
  const Strip<T> strip{a.by_query, reach};
  const int kv_head = job.head / a.group;

  constexpr int lane_rows = T::strip / 8;
  WarpTile<T::strip, T::v_size> o;
  OnlineSoftmax<4> softmax[lane_rows];
  float factor[lane_rows];
  const auto use = [&](int stage, int key, auto halfway) {
    const ScoreTile<false, E> tile{a, job.batch, job.head, reach.first, key};
    auto p = strip.scores(tile, shared.q, shared.keys[stage].qk);
    halfway();
    bool rescales = false;
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) {
      factor[r] = softmax[r].rescale(p.at[r], a.scale2);
      rescales |= factor[r] != 1;
    }
    if (__any_sync(~0U, rescales)) o.scale_rows(factor);
    tile.drop(p, softmax);
#pragma unroll
    for (int r = 0; r < lane_rows; ++r) softmax[r].weigh(p.at[r], a.scale2);
    start_adding(o, p, shared.keys[stage].v.matrix());
  };
  strip.for_each_tile(
      [&](int stage, int key) { shared.keys[stage].qk.load(a.k, {job.batch, key, kv_head}, reach.columns, a.qk_size); },
      [&](int stage, int key) { shared.keys[stage].v.load(a.v, {job.batch, key, kv_head}, reach.columns, a.v_size); },
      use);

#pragma unroll
  for (int r = 0; r < lane_rows; ++r) {
    const auto [normalizer, lse] = a.finish(softmax[r], job.head);
    const int query = reach.first + o.row(r);
    if (o.col(0) == 0 && query < queries) a.lse_of(job.batch, job.head)[query] = lse;
    factor[r] = normalizer;
  }
  o.scale_rows(factor);
  if constexpr (Gated) apply_gates(o, gates_of(a, job.batch, job.head, reach.first));
  cuda::store(rows_of(a.o, job.batch, job.head, queries, a.v_size).from(reach.first), o, shared.q, strip.offset());
}

template <Edits E>
void run(Stream stream, const Arguments& a) {
  with_tiling<Tiling<32, 32, 32, 64>, Tiling<64, 64, 32, 64>, Tiling<96, 96, 32, 64>,
              Tiling<128, 128, 32, E != Edits::none ? 32 : 48>, Tiling<192, 128, 32, 32>, Tiling<192, 192, 16, 96, 1>,
              Tiling<256, 256, 16, 64, 1>>(a, [&]<class T>() {
    const TileOrder order = TileOrder::of_queries(a, T::rows);
    launch(attend<T, instance_for(E, T::qk_size)>, {order.jobs(), threads, sizeof(Memory<T>)}, stream, a, order);
  });
}

/// A few sizes serve all heads.
void run_gated(Stream stream, const Arguments& a) {
  with_tiling<Tiling<64, 64, 32, 64>, Tiling<128, 128, 32, 48>, Tiling<256, 256, 16, 64, 1>>(a, [&]<class T>() {
    const TileOrder order = TileOrder::of_queries(a, T::rows);
    launch(attend<T, Edits::none, true>, {order.jobs(), threads, sizeof(Memory<T>)}, stream, a, order);
  });
}

}  // namespace
}  // namespace sm80

void attention_sm80(Stream stream, const sm80::Arguments& a) {
  if (a.gate.data) return sm80::run_gated(stream, a);
  with_edits(a, [&]<Edits E>() { sm80::run<E>(stream, a); });
}

}  // namespace pb::cuda
