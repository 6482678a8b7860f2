// Attention's backward on Hopper.
//
// `by_key` keeps 128 keys and computes the transposed scores, so that P^T and dS^T are already in the registers from
// which dV += P^T dO and dK += dS^T Q take them. dQ = dS K sums over the keys of many blocks, and comes in two ways:
// - `by_key` adds its share to an fp32 buffer. That is five products in all, but the order of the sum varies.
// - `by_query` computes the scores again: seven products, and the same bits in every run. It also serves heads of more
//   than 128 channels, which leave no registers for dQ.
// Heads of 256 leave none for a second sum either, so `by_key` runs twice, for dK and for dV.
#include <pullback/backends/cuda/attention/attention_sm90.cuh>

namespace pb::cuda::sm90 {
namespace {

enum class Gives : std::uint8_t { dq, dk, dv, dk_dv, all };

/// Both kernels keep two tiles of rows, Q and dO or K and V, and stream the other two past them as columns.
template <int Dqk, int Dv, int Step, int Stages, Gives Results, Edits E>
struct Tiling {
  enum : int { qk_size = Dqk, v_size = Dv, step = Step };
  static constexpr Edits edits = E;
  enum : bool {
    adds_dq = Results == Gives::all,
    gives_dk = Results != Gives::dv,
    gives_dv = Results != Gives::dk,
    needs_dp = gives_dk,
    has_scratch = Dqk < 256 || !needs_dp
  };

  template <int Rows>
  struct QueryMaps {
    // NOLINTNEXTLINE(google-explicit-constructor)
    QueryMaps(const AttentionTensors& t) : qk(t.q), v(t.d_o) {}
    __device__ void parts(const auto& f) const { f(qk), f(v); }
    HeadMap<Rows, Dqk> qk;
    HeadMap<Rows, Dv> v;
  };
  template <int Rows>
  struct KeyMaps {
    // NOLINTNEXTLINE(google-explicit-constructor)
    KeyMaps(const AttentionTensors& t) : qk(t), v(t.v) {}
    __device__ void parts(const auto& f) const { f(qk), f(v); }
    KeyMap<Rows, Dqk> qk;
    HeadMap<Rows, Dv> v;
  };
  template <int Rows>
  struct FirstTile {
    Tile<Rows, Dqk> qk;

    template <class Maps>
    __device__ void load(const Maps& from, Place at, Barrier& done) {
      sm90::load(qk, from.qk, at, done);
    }
  };
  template <int Rows>
  struct Tiles {
    Tile<Rows, Dqk> qk;
    Tile<Rows, Dv> v;

    template <class Maps>
    __device__ void load(const Maps& from, Place at, Barrier& done) {
      sm90::load(qk, from.qk, at, done);
      sm90::load(v, from.v, at, done);
    }
  };

  template <class RowMaps, class ColumnMaps>
  struct Parameters {
    struct Maps {
      RowMaps rows;
      ColumnMaps columns;
      __device__ void parts(const auto& f) const { f(rows), f(columns); }
    };

    Arguments a;
    Schedule schedule;
    UnpaddedMaps<Maps> maps;
    int parts = 1;  ///< Each group of query heads is split among this many jobs, which then write partial sums.
    RegisterImage<Dqk>*dq_sums = nullptr, *dk_parts = nullptr;
    RegisterImage<Dv>* dv_parts = nullptr;
    Heads<BFloat16> dk_tail{};
  };
  using OfQueries = Parameters<QueryMaps<job_rows>, KeyMaps<Step>>;
  using OfKeys = Parameters<KeyMaps<job_rows>, QueryMaps<Step>>;

  struct Memory {
    std::conditional_t<needs_dp, Tiles<job_rows>, FirstTile<job_rows>> rows;
    Tiles<Step> columns[Stages];
    /// Results leave through it, or where there is no room for it, through the rows. It also holds dS^T, for dQ.
    std::conditional_t<has_scratch, Tile<job_rows, adds_dq ? Step : 64>, float4> scratch[adds_dq ? 2 : 1];
    std::conditional_t<adds_dq, RegisterImage<Dqk>, float4> dq[adds_dq ? Step / 16 : 1];
    alignas(16) float lse2[Stages][Step], delta[Stages][Step];
    Job job;
    Ring<1> row_ring;
    Ring<Stages> column_ring;
    Barrier ds_stored[2];

    __device__ void init() {
      row_ring.init(working_warps);
      column_ring.init(working_warps);
      for (Barrier& barrier : ds_stored) barrier.init(32 * working_warps);
    }
  };
};

/// A job of `by_query` meets one head of columns, and one of `by_key` meets several in turn.
template <class T, bool ByKey, class Parameters>
__device__ __forceinline__ void feed(const Parameters& p, typename T::Memory& shared) {
  constexpr int bytes = sizeof(shared.columns[0]) + (ByKey ? 2 * sizeof(shared.lse2[0]) : 0);
  const int heads = ByKey ? p.a.group / p.parts : 1;
  const auto& maps = p.maps.acquire();
  unsigned jobs = 0, n = 0;
  for (Job job = p.schedule.first(); job; job = p.schedule.next()) {
    const Place rows{job.batch, job.first, job.head / p.parts};
    prefetch(maps.rows.qk, rows);
    if (T::needs_dp) prefetch(maps.rows.v, rows);
    Place at{job.batch, job.walk.begin, ByKey ? job.head * heads : job.head / p.a.group};
    bool has_rows = false;
    for (const int end = at.head + heads; at.head < end; ++at.head) {
      for (at.token = job.walk.begin; at.token < job.walk.end; at.token += T::step, ++n) {
        Barrier& full = shared.column_ring.reserve(n, bytes);
        const int stage = shared.column_ring.stage(n);
        shared.columns[stage].load(maps.columns, at, full);
        if constexpr (ByKey) {
          const RowStatistics statistics = p.a.statistics_of(at.batch, at.head);
          load(shared.lse2[stage], statistics.lse2 + at.token, full);
          load(shared.delta[stage], statistics.delta + at.token, full);
        }
        if (std::exchange(has_rows, true)) continue;
        // The last job is still using the rows when the first columns of this one can go.
        Barrier& rows_full = shared.row_ring.reserve(jobs++);
        shared.job = job;
        rows_full.arrive_expecting(sizeof(shared.rows));
        shared.rows.load(maps.rows, rows, rows_full);
      }
    }
  }
  Barrier& rows_full = shared.row_ring.reserve(jobs);
  shared.job = {};
  rows_full.arrive();
}

/// Starts S = Q K^T and dP = dO V^T, or their transposes, for the warpgroup's rows.
template <class T, class Where>
__device__ __forceinline__ void start_products(WarpTile<16, T::step>& s, WarpTile<16, T::step>& dp, const Where& tile,
                                               typename T::Memory& shared, int stage, int row) {
  start_scores(s, tile, view(shared.rows.qk).template rows<64>(row / 64 * 64), view(shared.columns[stage].qk));
  if constexpr (T::needs_dp) {
    start_product(dp, view(shared.rows.v).template rows<64>(row / 64 * 64), view(shared.columns[stage].v).transposed());
  }
}

/// Zeros the weights that `drop` has negated.
template <int Cols>
__device__ __forceinline__ void zero_dropped(Fragments<Cols>& weights) {
#pragma unroll
  for (int i = 0; i < Cols / 4; ++i) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(weights.at[i / 4][i % 4]) : "r"(0));
}

/// Calls `write(scratch)` at the end of a job, and releases its rows unless its last step has.
template <class T, class Write>
__device__ __forceinline__ void end_job(typename T::Memory& shared, unsigned job, unsigned steps, Write write) {
  if constexpr (T::has_scratch) {
    if (T::adds_dq) shared.row_ring.release(job);
    write(shared.scratch[T::adds_dq ? steps % 2 : 0]);
  } else {
    sync_group();
    write(shared.rows.qk);
    publish_stores();
    shared.row_ring.release(job);
  }
}

template <int Cols, class Scratch>
__device__ __forceinline__ void write(const Heads<BFloat16>& to, Place at, int tokens, int channels,
                                      WarpTile<16, Cols>& sum, float scale, Scratch& scratch, int row) {
  if (!to.data) return;
  sum.scale(scale);
  store(rows_of(to, at.batch, at.head, tokens, channels).from(at.token + row), rounded(sum), scratch, row);
}

/// Likewise, but in two pieces if the sum is as wide as keys that have a tail.
template <int Cols, class Scratch>
__device__ __forceinline__ void write(const Heads<BFloat16>& to, const Heads<BFloat16>& tail, Place at, int tokens,
                                      int channels, WarpTile<16, Cols>& sum, float scale, Scratch& scratch, int row) {
  if constexpr (Cols == key_front + key_tail) {
    const auto rows = [&](const Heads<BFloat16>& piece, int cols) {
      return rows_of(piece, at.batch, at.head, tokens, cols).from(at.token + row);
    };
    sum.scale(scale);
    const Fragments<Cols> whole = rounded(sum);
    if (to.data) store(rows(to, key_front), whole.template cols<key_front>(0), scratch, row);
    if (tail.data) store(rows(tail, channels - key_front), whole.template cols<key_tail>(key_front), scratch, row);
  } else {
    write(to, at, tokens, channels, sum, scale, scratch, row);
  }
}

template <class T>
__global__ void __launch_bounds__(block_threads, 1) by_query(const __grid_constant__ typename T::OfQueries p) {
  auto& shared = ptx::shared_memory<typename T::Memory>();
  const Arguments& a = p.a;
  const auto work = [&](int row) {
    for (unsigned jobs = 0, n = 0;; ++jobs) {
      shared.row_ring.wait(jobs);
      const Job job = shared.job;
      if (!job) return;
      const RowMask mask(a.by_query, job.first + row);
      WarpTile<16, T::qk_size> dq;
      const RowStatistics all = a.statistics_of(job.batch, job.head);
      const int query = job.first + row + dq.row(0);
      const float lse2[2]{all.lse2[query], all.lse2[query + 8]}, delta[2]{all.delta[query], all.delta[query + 8]};

      for (int key = job.walk.begin; key < job.walk.end; key += T::step, ++n) {
        const int stage = shared.column_ring.wait(n);
        WarpTile<16, T::step> s, dp;
        const ScoreTile<false, T::edits> tile{a, job.batch, job.head, job.first + row, key};
        start_products<T>(s, dp, tile, shared, stage, row);
        finish<1>(s);
        mask.hide(s, key);
        s.for_each([&](float& x, int r, int /*c*/) { x = softmax_weight(x, a.scale2, lse2[r]); });
        finish_after<0>(s, dp);
        if (T::has_scratch && key + T::step >= job.walk.end) shared.row_ring.release(jobs);
        tile.drop(s, dp);
        dp.for_each([&](float& x, int r, int c) { x = fabsf(s.at[r][c]) * (x - delta[r]); });
        start_adding(dq, rounded(dp), view(shared.columns[stage].qk));
        finish<0>(dq);
        shared.column_ring.release(n);
      }
      end_job<T>(shared, jobs, n, [&](auto& scratch) {
        write(a.dq, job.rows(), a.by_query.rows, a.qk_size, dq, a.scale, scratch, row);
      });
    }
  };
  divide_roles(shared, [&] { feed<T, false>(p, shared); }, work);
}

/// The index of a warp's rows among the `RegisterImage`s of a tensor whose heads are padded to whole jobs.
__device__ inline Index strip_of(Place at, int heads, int tokens) {
  return (Index{at.batch} * heads + at.head) * ((tokens + job_rows - 1) / job_rows * working_warps) + at.token / 16;
}

/// Adds step n's share of dQ to its sums. The warpgroups take turns at this, so each has dS^T of both. That also frees
/// the buffers in time: who meets the other at step n has finished all that it began at step n - 1.
template <class T>
__device__ __forceinline__ void add_dq(const typename T::OfKeys& p, typename T::Memory& shared, Place queries,
                                       unsigned n, int row) {
  constexpr int halves = T::step / 64;
  const int warp = row % 64 / 16;
  WarpTile<16, T::qk_size> dq[halves];
  shared.ds_stored[n % 2].wait(n / 2);
#pragma unroll
  for (int i = 0; i < halves; ++i) {
    start_product(dq[i], view(shared.scratch[n % 2]).transposed().template rows<64>(64 * i), view(shared.rows.qk));
  }
  finish<0>(dq[0], dq[halves - 1]);
  sync_group();  // before any warp of this group writes dS^T again
#pragma unroll
  for (int i = 0; i < halves; ++i) shared.dq[group_warps * i + warp].store(dq[i]);
  publish_stores();
  __syncwarp();
  auto* sums = p.dq_sums + strip_of(queries, p.a.heads, p.a.by_key.cols);
  if (elect_lane()) {
#pragma unroll
    for (int i = 0; i < halves; ++i) add_to_global(sums + group_warps * i + warp, shared.dq[group_warps * i + warp]);
  }
}

template <class T>
__global__ void __launch_bounds__(block_threads, 1) by_key(const __grid_constant__ typename T::OfKeys p) {
  auto& shared = ptx::shared_memory<typename T::Memory>();
  const Arguments& a = p.a;
  const auto work = [&](int row) {
    const int heads = a.group / p.parts;
    for (unsigned jobs = 0, n = 0;; ++jobs) {
      shared.row_ring.wait(jobs);
      const Job job = shared.job;
      if (!job) return wait_until_sent();
      const RowMask mask(a.by_key, job.first + row);
      WarpTile<16, T::qk_size> dk;
      WarpTile<16, T::v_size> dv;

      for (int head = 0; head < heads; ++head) {
        for (int query = job.walk.begin; query < job.walk.end; query += T::step, ++n) {
          const int stage = shared.column_ring.wait(n);
          WarpTile<16, T::step> s, dp;
          const ScoreTile<true, T::edits> tile{a, job.batch, job.head * heads + head, job.first + row, query};
          start_products<T>(s, dp, tile, shared, stage, row);
          const float *lse2 = shared.lse2[stage] + s.col(0), *delta = shared.delta[stage] + s.col(0);
          finish<T::needs_dp>(s);
          mask.hide(s, query);
          s.for_each([&](float& x, int /*r*/, int c) { x = softmax_weight(x, a.scale2, column_value(lse2, c)); });
          if constexpr (T::needs_dp) {
            T::qk_size > 64 ? finish_after<0>(s, dp) : finish<0>(dp);  // short products end before the exponentials
          }
          const bool is_last = head == heads - 1 && query + T::step >= job.walk.end;
          if (T::has_scratch && !T::adds_dq && is_last) shared.row_ring.release(jobs);
          tile.drop(s, dp);
          dp.for_each([&](float& x, int r, int c) { x = fabsf(s.at[r][c]) * (x - column_value(delta, c)); });
          Fragments<T::step> weights = rounded(s), ds = rounded(dp);
          if constexpr (T::adds_dq) store(shared.scratch[n % 2], row, ds);
          if (tile.drops()) zero_dropped(weights);
          if constexpr (T::gives_dv) start_adding(dv, weights, view(shared.columns[stage].v));
          if constexpr (T::gives_dk) start_adding(dk, ds, view(shared.columns[stage].qk));
          if constexpr (T::adds_dq) {
            wait_until_sent();
            publish_stores();
            shared.ds_stored[n % 2].arrive();
          }
          T::gives_dk&& T::gives_dv ? finish<0>(dv, dk) : T::gives_dk ? finish<0>(dk) : finish<0>(dv);
          shared.column_ring.release(n);
          if constexpr (T::adds_dq) {
            if (n % 2 == row / 64) add_dq<T>(p, shared, {job.batch, query, job.head * heads + head}, n, row);
          }
        }
      }
      end_job<T>(shared, jobs, n, [&](auto& scratch) {
        if (p.parts > 1) {
          const Index strip = strip_of({job.batch, job.first + row, job.head}, a.kv_heads * p.parts, a.by_key.rows);
          if (T::gives_dk) p.dk_parts[strip].store(dk);
          if (T::gives_dv) p.dv_parts[strip].store(dv);
        } else {
          if (T::gives_dk) write(a.dk, p.dk_tail, job.rows(), a.by_key.rows, a.qk_size, dk, a.scale, scratch, row);
          if (T::gives_dv) write(a.dv, job.rows(), a.by_key.rows, a.v_size, dv, a.dropout.scale(), scratch, row);
        }
      });
    }
  };
  divide_roles(shared, [&] { feed<T, true>(p, shared); }, work);
}

constexpr int rounding_rows = 32;  ///< In a block of `round_sums`: so few that one short sequence fills the card.

/// fp32 sums that wait in `RegisterImage`s, with `parts` heads for each head of the result.
template <int Cols>
struct Sums {
  Heads<BFloat16> to;
  int batches, heads, tokens, channels, parts;
  float scale;
  RegisterImage<Cols>* images = nullptr;
  Heads<BFloat16> tail{};

  __host__ __device__ int tiles() const { return (tokens + rounding_rows - 1) / rounding_rows; }
  __host__ __device__ Index blocks() const {
    return images && (to.data || tail.data) ? Index{batches} * heads * tiles() : 0;
  }
  Shape shape() const { return {Index{batches} * heads * parts, round_up(tokens, job_rows), Cols}; }

  __device__ __forceinline__ void round(int block, Tile<rounding_rows, 64>& scratch) const {
    const int head = block / tiles(), row = 16 * warp_index();
    const Place at{head / heads, block % tiles() * rounding_rows, head % heads};
    WarpTile<16, Cols> sum;
    for (int part = 0; part < parts; ++part)
      images[strip_of({at.batch, at.token + row, at.head * parts + part}, heads * parts, tokens)].add_to(sum);
    write(to, tail, at, tokens, channels, sum, scale, scratch, row);
  }
};

/// Blocks count from the end. So dk and dv go first, whose blocks take longest, and then the last heads of dq, which
/// are the likeliest to be in the L2 cache still.
template <int Dqk, int Dv>
__global__ void __launch_bounds__(2 * rounding_rows)
    round_sums(const Sums<Dqk> dq, const Sums<Dqk> dk, const Sums<Dv> dv) {
  __shared__ Tile<rounding_rows, 64> scratch;
  const int block = static_cast<int>(gridDim.x - 1 - blockIdx.x);
  const int first_dk = static_cast<int>(dq.blocks()), first_dv = first_dk + static_cast<int>(dk.blocks());
  if (block < first_dk) {
    dq.round(block, scratch);
  } else if (block < first_dv) {
    dk.round(block - first_dk, scratch);
  } else {
    dv.round(block - first_dv, scratch);
  }
}

bool sums_dq(const Arguments& a, bool repeatable) {
  return !repeatable && std::max(a.qk_size, a.v_size) <= 128 && a.dq.data && (a.dk.data || a.dv.data);
}

/// The workspace holds any sums of dq, and then these, which count the jobs drawn.
constexpr Index counters = 4;

template <class T>
void run_by_query(Stream stream, const Arguments& a, const AttentionTensors& t, int* drawn) {
  const Schedule schedule{TileOrder::of_queries(a, job_rows), a.by_query, 16, drawn};
  Buffer shortened;
  launch_jobs<typename T::Memory>(by_query<T>, stream, {a, schedule, {stream, {t, t}, a.by_query, shortened}});
}

template <class T>
void run_by_key(Stream stream, const Arguments& a, const AttentionTensors& t, int* drawn, float* dq_sums = nullptr) {
  const int parts = parts_of_a_group(a, job_rows, sm_count());
  Sums<T::qk_size> dq{a.dq, a.batches, a.heads, a.by_key.cols, a.qk_size, 1, a.scale};
  Sums<T::qk_size> dk{a.dk, a.batches, a.kv_heads, a.by_key.rows, a.qk_size, parts, a.scale};
  Sums<T::v_size> dv{a.dv, a.batches, a.kv_heads, a.by_key.rows, a.v_size, parts, a.dropout.scale()};
  const TensorOptions fp32 = t.q.options(DType::fp32);
  const Buffer dk_parts = T::gives_dk && parts > 1 ? empty(dk.shape(), fp32) : Tensor();
  const Buffer dv_parts = T::gives_dv && parts > 1 ? empty(dv.shape(), fp32) : Tensor();
  dq.images = reinterpret_cast<decltype(dq.images)>(dq_sums);
  dk.images = reinterpret_cast<decltype(dk.images)>(dk_parts.data<float>());
  dv.images = reinterpret_cast<decltype(dv.images)>(dv_parts.data<float>());
  dk.tail = heads_of<BFloat16>(t.tail.dk);

  const Schedule schedule{TileOrder::of_keys(a, job_rows, parts), a.by_key, T::adds_dq ? T::step : 16, drawn};
  Buffer shortened;
  launch_jobs<typename T::Memory>(
      by_key<T>, stream,
      {a, schedule, {stream, {t, t}, a.by_query, shortened}, parts, dq.images, dk.images, dv.images, dk.tail});
  launch(round_sums<T::qk_size, T::v_size>, {dq.blocks() + dk.blocks() + dv.blocks(), 2 * rounding_rows}, stream, dq,
         dk, dv);
}

template <Edits E>
void run(Stream stream, const Arguments& a, const AttentionTensors& tensors, bool repeatable, const Buffer& workspace) {
  float* sums = workspace.data<float>();
  int* drawn = reinterpret_cast<int*>(sums + workspace.numel() - counters);
  const bool wants_dk = a.dk.data || tensors.tail.dk.defined(), fuses = sums_dq(a, repeatable);
  const auto in_passes = [&]<class ByQuery, class... ByKey>() {
    if (a.dq.data) run_by_query<ByQuery>(stream, a, tensors, drawn);
    ((((ByKey::gives_dk && wants_dk) || (ByKey::gives_dv && a.dv.data)) ? run_by_key<ByKey>(stream, a, tensors, ++drawn)
                                                                        : void()),
     ...);
  };
  // Each step is the widest that the registers allow: below 128 columns, shared memory limits the tensor cores.
  using enum Gives;
  constexpr Edits wide = instance_for(E, 128);
  if (const int size = qk_tile_for(a.qk_size, a.v_size); size == 64) {
    if (fuses) return run_by_key<Tiling<64, 64, 128, 2, all, E>>(stream, a, tensors, drawn, sums);
    in_passes.template operator()<Tiling<64, 64, 128, 4, dq, E>, Tiling<64, 64, 128, 4, dk_dv, E>>();
  } else if (size == 128) {
    if (fuses) return run_by_key<Tiling<128, 128, 64, 3, all, wide>>(stream, a, tensors, drawn, sums);
    in_passes.template operator()<Tiling<128, 128, 128, 2, dq, wide>, Tiling<128, 128, 80, 3, dk_dv, wide>>();
  } else if (size == 192) {
    in_passes.template operator()<Tiling<192, 128, 96, 2, dq, wide>, Tiling<192, 128, 48, 3, dk_dv, wide>>();
  } else {
    in_passes.template operator()<Tiling<256, 256, 48, 2, dq, wide>, Tiling<256, 256, 48, 2, dk, wide>,
                                  Tiling<256, 256, 64, 2, dv, wide>>();
  }
}

}  // namespace

Index attention_workspace(const Arguments& a, bool repeatable) {
  const Index queries = Index{a.batches} * a.heads * round_up(a.by_query.rows, job_rows);
  return (sums_dq(a, repeatable) ? queries * qk_tile_for(a.qk_size, a.v_size) : 0) + counters;
}

void attention_vjp(Stream stream, const Arguments& a, const AttentionTensors& tensors, bool repeatable,
                   const Buffer& workspace) {
  with_edits(a, [&]<Edits E>() { run<E>(stream, a, tensors, repeatable, workspace); });
}

}  // namespace pb::cuda::sm90
