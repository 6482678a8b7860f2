// A block takes a slab of rows and 512 columns of one item. Each warp streams 64 of those columns through a queue of
// its own in shared memory, 16 rows at a time. Blocks leave partial sums, and a second kernel adds them.
//
// The registers hold the sums of 16 ranks. Higher ones go to cuBLASLt, after an elementwise kernel has written G.
#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/gemm/skinny_gemm.h>

#include <pullback/backends/cuda/gemm/lora.cuh>
#include <pullback/backends/cuda/kit/glu.cuh>
#include <pullback/backends/cuda/kit/overlap.cuh>
#include <pullback/backends/cuda/kit/tile.cuh>

namespace pb::cuda {
namespace {

constexpr int warps = 8, threads = 32 * warps, tile_cols = 64 * warps, ranks = most_fused_rank, most_jobs = 8;
using Eight = Pack<BFloat16>;
using GeluTanh = GluGate<GluActivation::gelu_tanh>;

struct Strided {
  float* data;
  Index row_stride, col_stride;

  __device__ float* at(Index row, Index col) const { return data + row * row_stride + col * col_stride; }
};

/// A `SkinnyGemm`.
struct Job {
  const BFloat16* right;
  RowMajor source, by_rows, by_rows_copy, left, back;
  Strided by_cols;
  float *row_sums, *col_sums;  // [tiles, M, 16] and [slabs, count, 16]
  const std::uint8_t* mask;
  float scale;
  int first, count, rank, tiles;
  bool writes;  // it is the first job with these columns
  bool right_is_dense;
};

struct Params {
  RowMajor x, copy, cotangent, gradient;
  int rows, cols, slab_rows, slabs, tiles, job_count;
  Job jobs[most_jobs];
  RowMajor dropped;  // for `elementwise`: G under the first job's mask
};

/// A source of G is named by the arrays that it reads: x; gate and up; or those and the cotangent.
constexpr int plain = 1, gated = 2, gated_vjp = 3;

/// Returns G. If `Drops`, that is under the mask `kept`, and so is `share`, which is added to the cotangent.
template <bool Drops, class Gate, int Arrays>
__device__ Eight activate(const Params& p, const Eight (&in)[Arrays], int row, int col, bool writes, unsigned kept,
                          Eight share = {}) {
  Eight g = in[0];
  if constexpr (Arrays >= gated) g = make_pack<BFloat16, 8>([&](int i) { return Gate(in[0][i]).value * in[1][i]; });
  if (writes && p.copy.data != nullptr) store_whole(p.copy.at(row, col), g);
  if constexpr (Drops) g = masked(g, kept), share = masked(share, kept);
  if constexpr (Arrays == gated_vjp) {
    if (!writes) return g;
    const auto dg = [&](int i) { return Drops ? in[2][i] + share[i] : in[2][i]; };
    BFloat16* to = p.gradient.at(row, col);
    store_whole(to, make_pack<BFloat16, 8>([&](int i) { return Gate(in[0][i]).slope * in[1][i] * dg(i); }));
    store_whole(to + p.cols, make_pack<BFloat16, 8>([&](int i) { return Gate(in[0][i]).value * dg(i); }));
  }
  return g;
}

__device__ const BFloat16* input_at(const Params& p, int array, int row, int col) {
  return array < gated ? p.x.at(row, col) + array * p.cols : p.cotangent.at(row, col);
}

/// With no product to take, the queues would only hold memory back: 3.6 TB/s for 4.2.
template <int Arrays, bool Drops, class Gate = Silu>
__global__ void elementwise(const __grid_constant__ Params p) {
  const Index pack = thread_index(), row_packs = p.cols / 8;
  const int row = static_cast<int>(pack / row_packs), col = static_cast<int>(pack % row_packs * 8);
  await_previous();
  admit_next();
  if (row >= p.rows) return;
  Eight in[Arrays];
#pragma unroll
  for (int array = 0; array < Arrays; ++array) in[array] = Eight::load(input_at(p, array, row, col));
  const Eight g = activate<Drops, Gate>(p, in, row, col, !Drops || p.jobs[0].writes, Drops ? p.jobs[0].mask[pack] : 0);
  if constexpr (Drops) g.store(p.dropped.at(row, col));
}

template <int Arrays>
struct Queue {
  static constexpr int steps = Arrays == plain ? 4 : 2;
  SharedTile<16, 64> at[warps][steps][Arrays];
};

/// Loads return in order, so one into registers waits for all the copies before it, and the queue runs empty. Where
/// there is room, `left` is queued too, as the four 8 x 8 matrices of each step.
struct QueueWithLeft {
  static constexpr int steps = 3;
  SharedTile<16, 64> at[warps][steps][plain];
  Eight left[warps][steps][32];
};

/// GeGLU's VJP under dropout would spill in the registers that two blocks leave it.
template <int Arrays, bool ByRows, bool ByCols, bool Drops, class Gate = Silu>
__global__ void __launch_bounds__(threads, Arrays == gated_vjp && Drops && std::is_same_v<Gate, GeluTanh> ? 1 : 2)
    multiply(const __grid_constant__ Params p) {
  constexpr bool adds_share = Arrays == gated_vjp && Drops, is_bare = Arrays == plain && !Drops;
  constexpr bool queues_left = is_bare && ByCols;
  using Shared = std::conditional_t<queues_left, QueueWithLeft, Queue<Arrays>>;
  constexpr int steps = Shared::steps;
  auto& shared = ptx::shared_memory<Shared>();
  auto& queue = shared.at[threadIdx.x / 32];
  __shared__ float4 shares[2][ByRows ? warps : 1][2][32];
  static_assert(sizeof(Shared) + sizeof(shares) <= ptx::portable_shared_bytes);
  const int slab = blockIdx.x / p.tiles, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int tile = blockIdx.x % p.tiles, index = 0;
  while (tile >= p.jobs[index].tiles) tile -= p.jobs[index++].tiles;
  const Job& job = p.jobs[index];
  const int first = slab * p.slab_rows, end = min(first + p.slab_rows, p.rows), corner = tile * tile_cols + 64 * warp;
  const int down = lane / 4, across = 2 * (lane % 4);  // this lane's place in an 8 x 8 matrix

  // To and from memory, a lane moves 8 columns of every fourth row.
  const int col = corner + lane % 8 * 8;
  const auto is_inside = [&](int row) { return row < end && col < job.count; };
  const auto pack_of = [&](SharedTile<16, 64>& rows, int i) -> Eight& {
    return *reinterpret_cast<Eight*>(rows.chunk_at(lane / 8 + i % 2 * 4, lane % 8, i / 2 * 8, 0));
  };
  // It activates the same packs, unless it must take those whose shares the tensor cores leave it. Reading the
  // lane afresh keeps their places out of the registers.
  const auto own_row = [&](int i) { return adds_share ? lane_index() / 4 + i / 2 * 8 : lane / 8 + 4 * i; };
  const auto own_col = [&](int i) { return adds_share ? corner + i % 2 * 32 + lane_index() % 4 * 8 : col; };
  // A bare pass is limited by its integer instructions, so it spends registers on addresses that only advance.
  const BFloat16* next = job.source.at(first + lane / 8, job.first + col);
  const BFloat16* next_left = job.left.at(first + lane / 16 * 8 + lane % 8, lane / 8 % 2 * 8);
  const int last = col < job.count ? end - lane / 8 : 0;
  const int last_left = lane / 8 % 2 * 8 < job.rank ? end - lane / 16 * 8 - lane % 8 : 0;
  const auto enqueue = [&](int top, int slot) {
#pragma unroll
    for (int i = 0; i < 4 * Arrays; ++i) {
      const int row = top + lane / 8 + i % 4 * 4, array = i / 4;
      Eight* to = &pack_of(queue[slot][array], i % 4);
      if constexpr (is_bare) {
        ptx::copy_async(to, next, top + 4 * i < last);
        next += 4 * job.source.stride;
      } else {
        ptx::copy_async(to, is_inside(row) ? input_at(p, array, row, job.first + col) : p.x.data, is_inside(row));
      }
    }
    if constexpr (queues_left) {
      ptx::copy_async(&shared.left[warp][slot][lane], next_left, top < last_left);
      next_left += 16 * job.left.stride;
    }
    ptx::commit_copies();
  };
  await_previous();
  admit_next();
  enqueue(first, 0);

  // Past the edges, G and `right` are zero, and the rest may repeat. What comes of repeated ranks is unused.
  // `right` is asked for before the rest of the queue, so that the first step need not wait for that.
  std::uint32_t left[4] = {}, right[2][8] = {}, odd_rows[2][8] = {};
  const int job_rank = job.rank, width = job.count - corner;
  const int widths[2] = {down < job_rank ? width : 0, down + 8 < job_rank ? width : 0};
  if (is_bare && job.right_is_dense) {
    const auto* from = reinterpret_cast<const std::uint16_t*>(job.right) + Index{corner + across} * job_rank + down;
#pragma unroll
    for (int i = 0; ByRows && i < 8; ++i, from += 8 * job_rank) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (8 * i < widths[half]) right[half][i] = from[8 * half], odd_rows[half][i] = (from + job_rank)[8 * half];
      }
    }
  } else {
    const BFloat16* from = job.right + Index{down} * job.count + corner + across;
#pragma unroll
    for (int half = 0; ByRows && half < 2; ++half, from += Index{8} * job.count) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (8 * i < widths[half]) right[half][i] = pair_at(from + 8 * i);
      }
    }
  }
#pragma unroll
  for (int slot = 1; slot < steps; ++slot) enqueue(first + 16 * slot, slot);
#pragma unroll
  for (int i = 0; i < 16; ++i) right[i / 8][i % 8] |= odd_rows[i / 8][i % 8] << 16;

  const int rank_of[2] = {0, job.rank > 8 ? 8 : 0};
  unsigned kept[4] = {};
  const auto load_ahead = [&](int top) {
#pragma unroll
    for (int i = 0; Drops && i < 4; ++i)
      kept[i] = job.mask[Index{min(top + own_row(i), end - 1)} * (p.cols / 8) + min(own_col(i), job.count - 8) / 8];
#pragma unroll
    for (int i = 0; ByCols && !queues_left && i < 4; ++i)
      left[i] = pair_at(job.left.at(min(top + down + i / 2 * 8, end - 1), rank_of[i % 2] + across));
  };
  load_ahead(first);
  // The columns of `back` are ordered as in `masked_gemms`, so that a lane's results are whole packs.
#pragma unroll
  for (int i = 0; adds_share && i < 4; ++i) {
    const int rank = i / 2 * 8 + down, at = min(own_col(i), job.count - 8);
    const Eight own = job.back.data != nullptr && rank < job.rank ? Eight::load(job.back.at(rank, at)) : Eight{};
#pragma unroll
    for (int j = 0; j < 4; ++j) right[i / 2][i % 2 * 4 + j] = ptx::transposed(own.pairs[j]);
  }

  WarpTile<ranks, 64> by_cols;
  for (int top = first, step = 0; top < end; top += 16, ++step) {
    const std::uint32_t own_left[4] = {left[0], left[1], left[2], left[3]};
    const unsigned own_kept = kept[0] | kept[1] << 8 | kept[2] << 16 | kept[3] << 24;
    load_ahead(top + 16);
    ptx::wait_for_groups<steps - 1>();
    if constexpr (adds_share) __syncwarp();  // lanes take other packs than they fetched
    auto& arrays = queue[step % steps];
    if (Arrays != plain || Drops || (job.writes && p.copy.data != nullptr)) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto own = [&](SharedTile<16, 64>& rows) -> Eight& {
          return adds_share ? *reinterpret_cast<Eight*>(rows.chunk_at(down, lane % 4, i / 2 * 8, i % 2 * 4))
                            : pack_of(rows, i);
        };
        const int row = top + own_row(i), at = own_col(i);
        Eight in[Arrays];
#pragma unroll
        for (int array = 0; array < Arrays; ++array) in[array] = own(arrays[array]);
        Eight share{};
#pragma unroll
        for (int j = 0; adds_share && j < 4; ++j) {
          float c[4] = {};
          ptx::mma(c[0], c[1], c[2], c[3], {own_left[i / 2 * 2], 0, own_left[i / 2 * 2 + 1], 0},
                   right[0][i % 2 * 4 + j], right[1][i % 2 * 4 + j]);
          share.pairs[j] = pack_bf16(c[0], c[1]);
        }
        const bool writes = job.writes && row < end && at < job.count;
        const Eight g = activate<Drops, Gate>(p, in, row, job.first + at, writes, own_kept >> 8 * i, share);
        if (Arrays != plain || Drops) own(arrays[0]) = g;
      }
    }
    __syncwarp();

    std::uint32_t left_t[4];
    if constexpr (queues_left) ptx::load_matrices<true>(left_t, &shared.left[warp][step % steps][lane]);
#pragma unroll
    for (int i = 0; ByCols && !queues_left && i < 4; ++i) left_t[i] = ptx::transposed(own_left[i]);
    WarpTile<16, ranks> by_rows;
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const void* place = arrays[0].chunk_at(lane % 16, lane / 16, 0, 2 * k);
      std::uint32_t g[4];
      const auto add = [](auto& sums, int n, const std::uint32_t(&a)[4], const std::uint32_t* b) {
        ptx::mma(sums.at[0][2 * n], sums.at[0][2 * n + 1], sums.at[1][2 * n], sums.at[1][2 * n + 1], a, b[0], b[1]);
      };
      if constexpr (ByRows) {
        ptx::load_matrices<false>(g, place);
        add(by_rows, 0, g, right[0] + 2 * k);
        add(by_rows, 1, g, right[1] + 2 * k);
      }
      if constexpr (ByCols) {
        ptx::load_matrices<true>(g, place);
        add(by_cols, 2 * k, left_t, g);
        add(by_cols, 2 * k + 1, left_t, g + 2);
      }
    }
    __syncwarp();
    enqueue(top + 16 * steps, step % steps);

    if constexpr (ByRows) {
      shares[step % 2][warp][0][lane] = {by_rows.at[0][0], by_rows.at[0][1], by_rows.at[0][2], by_rows.at[0][3]};
      shares[step % 2][warp][1][lane] = {by_rows.at[1][0], by_rows.at[1][1], by_rows.at[1][2], by_rows.at[1][3]};
      __syncthreads();
      float sum = 0;
#pragma unroll
      for (int w = 0; w < warps; ++w) sum += reinterpret_cast<const float*>(shares[step % 2][w])[threadIdx.x];
      const int row = top + threadIdx.x / 16,
                rank = threadIdx.x / 4 % 4 * 2 + threadIdx.x / 2 % 2 * 8 + threadIdx.x % 2;
      if (row < end) job.row_sums[(Index{tile} * p.rows + row) * ranks + rank] = sum;
    }
  }
  ptx::wait_for_copies();

#pragma unroll
  for (int c = 0; ByCols && c < 16; ++c) {
    const int at = corner + c / 2 * 8 + across + c % 2;
    float* to = job.col_sums + (Index{slab} * job.count + at) * ranks + down;
    if (at < job.count) to[0] = by_cols.at[0][c], to[8] = by_cols.at[1][c];
  }
}

/// Partial sums, [parts, count, 16]. Each four neighbouring results are added up by 2^`lane_bits` lanes of a warp, so
/// that a lane has all its loads in flight at once.
struct Partials {
  static constexpr int batch = 8;
  const float* data;
  int parts, count, lane_bits = 0;

  __host__ __device__ Partials(const float* data, int parts, int count)
      : data(data), parts(parts), count(data != nullptr ? count : 0) {
    while (lane_bits < 4 && batch << lane_bits < parts) ++lane_bits;
  }
  __host__ __device__ Index warps() const { return ((Index{count} << lane_bits) + 7) / 8; }
};

__global__ void __launch_bounds__(threads) reduce_split_k(const __grid_constant__ Params p) {
  const Job& job = p.jobs[blockIdx.x % p.job_count];
  const Partials rows(job.row_sums, job.tiles, p.rows), cols(job.col_sums, p.slabs, job.count);
  const Index warp = Index{blockIdx.x / p.job_count} * warps + threadIdx.x / 32;
  const bool of_rows = warp < rows.warps();
  const Partials sums = of_rows ? rows : cols;
  const int lane = threadIdx.x % 32, side = 32 >> sums.lane_bits, own = lane >> (5 - sums.lane_bits);
  const Index at = 4 * ((of_rows ? warp : warp - rows.warps()) * side + (lane & (side - 1)));
  const Index results = Index{sums.count} * ranks;

  admit_next();
  await_previous();
  Pack<float, 4> total{};
#pragma unroll 1
  for (int first = own; first < sums.parts && at < results; first += Partials::batch << sums.lane_bits) {
    Pack<float, 4> terms[Partials::batch] = {};
#pragma unroll
    for (int b = 0; b < Partials::batch; ++b) {
      const int part = first + (b << sums.lane_bits);
      if (part < sums.parts) terms[b] = Pack<float, 4>::load(sums.data + part * results + at);
    }
#pragma unroll
    for (const auto& term : terms) total = make_pack<float, 4>([&](int i) { return total[i] + term[i]; });
  }
  for (int lanes = side; lanes < 32; lanes *= 2)
    total = make_pack<float, 4>([&](int i) { return total[i] + __shfl_xor_sync(~0U, total[i], lanes); });
  if (own > 0 || at >= results) return;
  const int place = static_cast<int>(at / ranks), rank = static_cast<int>(at % ranks);
  if (of_rows) {
    if (rank / 8 * 8 >= job.rank) return;
    const auto result = make_pack<BFloat16, 4>([&](int i) { return job.scale * total[i]; });
    result.store(job.by_rows.at(place, rank));
    if (job.by_rows_copy.data != nullptr) result.store(job.by_rows_copy.at(place, rank));
  } else if (job.by_cols.row_stride == 1 && job.rank % 4 == 0) {
    if (rank < job.rank) store_whole(job.by_cols.at(rank, place), total);
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (rank + i < job.rank) *job.by_cols.at(rank + i, place) = total[i];
    }
  }
}

std::vector<Job> jobs_of(const Tensor& x, std::span<const SkinnyGemm> all) {
  std::vector<Job> jobs;
  for (const SkinnyGemm& t : all) {
    Job job{.source = row_major(t.source.defined() ? t.source : x),
            .by_rows = row_major(t.by_rows),
            .by_rows_copy = row_major(t.by_rows_copy),
            .left = row_major(t.left),
            .back = row_major(t.back),
            .mask = bytes_of(t.mask),
            .scale = t.scale,
            .first = static_cast<int>(t.first),
            .count = static_cast<int>(t.count),
            .rank = static_cast<int>(t.rank()),
            .tiles = static_cast<int>(ceil_div(t.count, tile_cols)),
            .writes = jobs.empty() || jobs.back().first != t.first,
            .right_is_dense = t.right.defined() && t.right.stride(0) != 1};
    if (const Buffer r = t.right; r.defined()) job.right = r.data<BFloat16>();
    if (const Buffer c = t.by_cols; c.defined()) job.by_cols = {c.data<float>(), c.stride(0), c.stride(1)};
    jobs.push_back(job);
  }
  return jobs;
}

/// With the bytes of its queue. The activation is a template argument, since `multiply` has no registers to spare.
template <bool Drops, class Gate = Silu>
std::pair<void (*)(Params), int> kernel_for(const SkinnyInput& source, bool by_rows, bool by_cols) {
  if (std::is_same_v<Gate, Silu> && source.activation == GluActivation::gelu_tanh)
    return kernel_for<Drops, GeluTanh>(source, by_rows, by_cols);
  if (source.cotangent.defined()) return {multiply<gated_vjp, false, true, Drops, Gate>, sizeof(Queue<gated_vjp>)};
  if (source.gated) return {multiply<gated, true, false, Drops, Gate>, sizeof(Queue<gated>)};
  return {!by_cols  ? multiply<plain, true, false, Drops>
          : by_rows ? multiply<plain, true, true, false>
                    : multiply<plain, false, true, Drops>,
          by_cols && !Drops ? sizeof(QueueWithLeft) : sizeof(Queue<plain>)};
}

template <bool Drops, class Gate = Silu>
void launch_elementwise(Stream stream, const SkinnyInput& source, const Params& params) {
  if (std::is_same_v<Gate, Silu> && source.activation == GluActivation::gelu_tanh)
    return launch_elementwise<Drops, GeluTanh>(stream, source, params);
  launch_early(source.cotangent.defined() ? elementwise<gated_vjp, Drops, Gate>
               : source.gated             ? elementwise<gated, Drops, Gate>
                                          : elementwise<plain, Drops>,
               per_item(Index{params.rows} * params.cols / 8), stream, params);
}

void run(Stream stream, const SkinnyInput& source, Params params, std::span<const Job> jobs,
         const BatchedCopy& overlapped) {
  const Index rows = params.rows;
  const bool by_rows = jobs[0].right != nullptr, by_cols = jobs[0].left.data != nullptr;
  for (const Job& job : jobs) params.tiles += (params.jobs[params.job_count++] = job).tiles;
  // One wave of blocks; but a slab's sums over its rows must stay small beside those rows.
  const Index even_share = round_up(ceil_div(rows, std::max(2 * sm_count() / params.tiles, 1)), 16);
  params.slab_rows = static_cast<int>(std::max<Index>(even_share, by_cols ? 32 : 16));
  params.slabs = static_cast<int>(ceil_div(rows, params.slab_rows));

  std::vector<Buffer> sums;
  const auto room = [&](Index count) {
    return sums.emplace_back(empty({count, ranks}, source.x.options(DType::fp32))).data<float>();
  };
  Index most_warps = 0;
  for (Job& job : std::span(params.jobs, jobs.size())) {
    if (by_rows) job.row_sums = room(job.tiles * rows);
    if (by_cols) job.col_sums = room(Index{params.slabs} * job.count);
    most_warps = std::max(most_warps, Partials(job.row_sums, job.tiles, params.rows).warps() +
                                          Partials(job.col_sums, params.slabs, job.count).warps());
  }
  const auto [kernel, queue_bytes] = jobs[0].mask == nullptr ? kernel_for<false>(source, by_rows, by_cols)
                                                             : kernel_for<true>(source, by_rows, by_cols);
  launch_early(kernel, {Index{params.slabs} * params.tiles, threads, queue_bytes}, stream, params);
  overlapped.launch(stream, true);
  launch_early(reduce_split_k, {ceil_div(most_warps, warps) * params.job_count, threads}, stream, params);
}

/// cuBLASLt is fast only on aligned rows, so an odd rank's small matrices pass through padded copies.
void call_cublas(Stream stream, const Tensor& g, const SkinnyGemm& t) {
  const Index rank = t.rank(), padded = round_up(rank, 8);
  if (t.right.defined()) {
    const Tensor right = rank == padded ? t.right : zeros({t.count, padded}, g.options());
    if (rank < padded) assign(right.narrowed(1, 0, rank), t.right);
    gemm(stream, t.by_rows, g, right, {.scale = t.scale});
    if (t.by_rows_copy.defined()) assign(t.by_rows_copy, t.by_rows);
  }
  if (t.left.defined()) {
    const Tensor c = rank == padded ? t.by_cols : empty({padded, t.count}, t.by_cols.options());
    c.is_dense() ? gemm(stream, c, t.left.transposed(), g) : gemm(stream, c.transposed(), g.transposed(), t.left);
    if (rank < padded) assign(t.by_cols, c.narrowed(0, 0, rank));
  }
}

void run_unfused(Stream stream, const SkinnyInput& source, Params params, std::span<const SkinnyGemm> all,
                 const BatchedCopy& overlapped) {
  const bool drops = !all.empty() && all[0].mask.defined();
  Tensor g = source.gated ? source.copy : source.x;
  if (drops || (!g.defined() && !all.empty())) {
    g = empty({params.rows, params.cols}, source.x.options());
    (drops ? params.dropped : params.copy) = row_major(g);
  }
  const bool writes = !drops && (source.gated || source.copy.defined());
  if (writes) launch_elementwise<false>(stream, source, params);
  overlapped.launch(stream, writes);
  for (const SkinnyGemm& t : all) {
    params.jobs[0] = {.mask = bytes_of(t.mask), .writes = &t == all.data()};
    if (drops) launch_elementwise<true>(stream, source, params);
    call_cublas(stream, (t.source.defined() ? t.source : g).narrowed(1, t.first, t.count), t);
  }
}

}  // namespace

void skinny_gemm(Stream stream, const SkinnyInput& source, std::span<const SkinnyGemm> all,
                 const BatchedCopy& overlapped) {
  if (all.empty() && !source.gated) return overlapped.launch(stream);
  const Index rows = source.x.rows(), cols = source.x.cols() / (source.gated ? 2 : 1);
  const Params params{row_major(source.x),        row_major(source.copy), row_major(source.cotangent),
                      row_major(source.gradient), static_cast<int>(rows), static_cast<int>(cols)};
  if (all.empty() || std::ranges::max(all, {}, &SkinnyGemm::rank).rank() > most_fused_rank)
    return run_unfused(stream, source, params, all, overlapped);
  const std::vector<Job> jobs = jobs_of(source.x, all);
  for (std::size_t first = 0; first < jobs.size(); first += most_jobs) {
    run(stream, source, params, std::span(jobs).subspan(first, std::min<std::size_t>(most_jobs, jobs.size() - first)),
        first == 0 ? overlapped : BatchedCopy());
  }
}

}  // namespace pb::cuda
