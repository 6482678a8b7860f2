// Attention's forward on Hopper.
//
// The softmax takes about as long as the products, so it must hide behind them. Each step starts the scores of one tile
// of keys together with P V of the tile before. The maxima are found while P V runs, and the exponentials while the
// other warpgroup has the tensor cores. The steps run on across jobs, so the pipeline does not drain between them.
#include <pullback/backends/cuda/attention/attention_sm90.cuh>
#include <pullback/backends/cuda/attention/output_gate.cuh>

namespace pb::cuda::sm90 {
namespace {

template <int Dqk>
constexpr int step = Dqk < 256 ? 128 : 64;

template <int Dqk, int Dv>
struct Maps {
  HeadMap<job_rows, Dqk> q;
  KeyMap<step<Dqk>, Dqk> k;
  HeadMap<step<Dqk>, Dv> v;

  __device__ void parts(const auto& f) const { f(q), f(k), f(v); }
};

template <int Dqk, int Dv>
struct Forward {
  Arguments a;
  Schedule schedule;
  UnpaddedMaps<Maps<Dqk, Dv>> maps;
};

template <int Dqk, int Dv>
struct Memory {
  static constexpr int job_stages = Dqk <= 128 ? 2 : 1, stages = Dqk == 64 ? 4 : 2;

  Tile<job_rows, Dqk> q[job_stages];
  Tile<step<Dqk>, Dqk> k[stages];
  Tile<step<Dqk>, Dv> v[stages];
  Tile<job_rows, 64> scratch;
  Job jobs[job_stages];
  Ring<job_stages> q_ring;
  Ring<stages> k_ring, v_ring;

  __device__ void init() {
    q_ring.init(working_warps);
    k_ring.init(working_warps);
    v_ring.init(working_warps);
  }
};

/// Loads the tiles in the order of their use, so values lag one step behind keys.
template <int Dqk, int Dv>
__device__ __forceinline__ void feed(const Forward<Dqk, Dv>& p, Memory<Dqk, Dv>& shared) {
  constexpr bool has_room_ahead = Memory<Dqk, Dv>::job_stages > 1;
  const Maps<Dqk, Dv>& maps = p.maps.acquire();
  unsigned jobs = 0, n = 0;
  Place last{};
  const auto send_job = [&](const Job& job) {
    Barrier& full = shared.q_ring.reserve(jobs);
    const int stage = shared.q_ring.stage(jobs++);
    shared.jobs[stage] = job;
    full.arrive_expecting(job ? sizeof(shared.q[0]) : 0);
    if (job) load(shared.q[stage], maps.q, job.rows(), full);
  };
  const auto send_last_values = [&] {
    load(shared.v[shared.v_ring.stage(n - 1)], maps.v, last, shared.v_ring.reserve(n - 1, sizeof(shared.v[0])));
  };

  for (Job job = p.schedule.first(); job; job = p.schedule.next()) {
    has_room_ahead ? send_job(job) : prefetch(maps.q, job.rows());
    for (Place at{job.batch, job.walk.begin, job.head / p.a.group}; at.token < job.walk.end;
         at.token += step<Dqk>, ++n) {
      load(shared.k[shared.k_ring.stage(n)], maps.k, at, shared.k_ring.reserve(n, sizeof(shared.k[0])));
      if (n > 0) send_last_values();
      if (!has_room_ahead && at.token == job.walk.begin) send_job(job);
      last = at;
    }
  }
  send_last_values();
  send_job({});
}

template <Edits E, bool Gated, int Dqk, int Dv>
__device__ __forceinline__ void work(const Forward<Dqk, Dv>& p, Memory<Dqk, Dv>& shared, int row) {
  const Arguments& a = p.a;
  unsigned jobs = 0, n = 0;
  Job job = shared.jobs[shared.q_ring.wait(jobs)];
  int key = job.walk.begin;
  RowMask mask(a.by_query, job.first + row);
  OnlineSoftmax<4> softmax[2];
  float factor[2];
  WarpTile<16, step<Dqk>> scores;
  WarpTile<16, Dv> o;

  const auto tile = [&] { return ScoreTile<false, E>{a, job.batch, job.head, job.first + row, key}; };
  const auto start_scores = [&] {
    const auto q = view(shared.q[shared.q_ring.stage(jobs)]).template rows<64>(row / 64 * 64);
    sm90::start_scores(scores, tile(), q, view(shared.k[shared.k_ring.stage(n)]));
  };
  // Masks them, and sets the factor for what `o` holds of earlier keys.
  const auto take_scores = [&] {
    shared.k_ring.release(n++);
    if (key + step<Dqk> >= job.walk.end) {
      shared.q_ring.release(jobs++);
      if constexpr (Gated) prefetch_gates<Dv>(gates_of(a, job.batch, job.head, job.first + row));
    }
    mask.hide(scores, key);
#pragma unroll
    for (int r = 0; r < 2; ++r) factor[r] = softmax[r].rescale(scores.at[r], a.scale2);
    tile().drop(scores, softmax);
    key += step<Dqk>;
  };
  const auto weigh = [&] {
#pragma unroll
    for (int r = 0; r < 2; ++r) softmax[r].weigh(scores.at[r], a.scale2);
    return rounded(scores);
  };
  const auto write = [&](Place rows, const OnlineSoftmax<4>(&whole)[2]) {
    const int first = rows.token + row;
    float normalizer[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const auto result = a.finish(whole[r], rows.head);
      const int query = first + o.row(r);
      if (o.col(0) == 0 && query < a.by_query.rows) a.lse_of(rows.batch, rows.head)[query] = result.lse;
      normalizer[r] = result.normalizer;
    }
    o.scale_rows(normalizer);
    const auto to = rows_of(a.o, rows.batch, rows.head, a.by_query.rows, a.v_size).from(first);
    const Fragments<Dv> result = rounded(o);
    if constexpr (Gated) {
#pragma unroll
      for (int col = 0; col < Dv; col += 64) {  // in parts, to spare registers
        WarpTile<16, 64> part = widened(result.template cols<64>(col));
        apply_gates(part, gates_of(a, rows.batch, rows.head, first), col);
        store({to.data + col, to.stride, to.count, to.cols - col}, rounded(part), shared.scratch, row);
      }
    } else {
      store(to, result, shared.scratch, row);
    }
  };

  shared.k_ring.wait(n);
  start_scores();
  finish<0>(scores);
  take_scores();
  Fragments<step<Dqk>> weights = weigh();

  while (true) {
    const Place rows = job.rows();
    const OnlineSoftmax<4> so_far[2]{softmax[0], softmax[1]};
    const bool job_ends = key >= job.walk.end;
    if (job_ends) {
      job = shared.jobs[shared.q_ring.wait(jobs)];
      if (!job) {
        start_adding(o, weights, view(shared.v[shared.v_ring.wait(n - 1)]));
        finish<0>(o);
        return write(rows, so_far);
      }
      key = job.walk.begin;
      mask = RowMask(a.by_query, job.first + row);
      softmax[0] = softmax[1] = {};
    }

    shared.k_ring.wait(n);
    const int values = shared.v_ring.wait(n - 1);
    start_scores();
    start_adding(o, weights, view(shared.v[values]));
    finish<1>(scores);
    take_scores();
    finish_after<0>(scores, o);
    shared.v_ring.release(n - 2);
    weights = weigh();

    if (job_ends) {
      write(rows, so_far);
      o = {};
    } else if (__any_sync(~0U, factor[0] != 1 || factor[1] != 1)) {
      o.scale_rows(factor);
    }
  }
}

template <int Dqk, int Dv, Edits E, bool Gated = false>
__global__ void __launch_bounds__(block_threads, 1) attend(const __grid_constant__ Forward<Dqk, Dv> p) {
  auto& shared = ptx::shared_memory<Memory<Dqk, Dv>>();
  divide_roles(shared, [&] { feed(p, shared); }, [&](int row) { work<E, Gated>(p, shared, row); });
}

}  // namespace

void attention(Stream stream, const Arguments& a, const AttentionTensors& tensors) {
  const Buffer drawn = zeros({1}, tensors.q.options(DType::int32));
  const auto run = [&]<int Dqk, int Dv>() {
    const Schedule schedule{TileOrder::of_queries(a, job_rows), a.by_query, step<Dqk>, drawn.data<int>()};
    const Maps<Dqk, Dv> maps{tensors.q, KeyMap<step<Dqk>, Dqk>(tensors), tensors.v};
    Buffer shortened;
    with_edits(a, [&]<Edits E>() {
      const auto kernel = a.gate.data ? attend<Dqk, Dv, Edits::none, true> : attend<Dqk, Dv, instance_for(E, Dqk)>;
      launch_jobs<Memory<Dqk, Dv>>(kernel, stream, {a, schedule, {stream, maps, a.by_query, shortened}});
    });
  };
  if (const int size = qk_tile_for(a.qk_size, a.v_size); size == 64) {
    run.operator()<64, 64>();
  } else if (size == 128) {
    run.operator()<128, 128>();
  } else if (size == 192) {
    run.operator()<192, 128>();
  } else {
    run.operator()<256, 256>();
  }
}

}  // namespace pb::cuda::sm90
