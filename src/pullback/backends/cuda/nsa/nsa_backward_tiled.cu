// The selection's backward, and the sum of the three branches' dq. See nsa_fused.cuh.
#include <pullback/backends/cuda/nsa/nsa_slabs.cuh>
#include <utility>

namespace pb::cuda::PB_PATH {
namespace {

/// Of the gathered rows. With two, heads of 128 take 112 KB.
constexpr int stages = on_hopper ? 2 : 1;

template <int D>
struct Parameters {
  Slab slab;
  TileMap<tile_keys, D> k, v;
  const BFloat16 *q, *d_o, *window_dq;
  const float2* statistics;
  float scale, scale2;
  BFloat16* partial_dq;  ///< [row][D]
  BFloat16* partial_kv;  ///< [run][2][tile_keys][D]
  float* carried_kv;     ///< [tile][2][tile_keys][D]: the sums of a head that goes on in the next slab.
  BFloat16* dq;
  Heads<BFloat16> dk, dv;

  static constexpr int kv_size = 2 * tile_keys * D;

  /// From one run of a slab to the next, the list or the block advances; so their sum is a number of its own.
  __device__ BFloat16* kv_of(int list, int block) const {
    return partial_kv + Index{list - slab.lists.first_list(slab.first_section) + block} * kv_size;
  }
};

template <int D>
struct Memory {
  RunKeys<D, group_threads> keys;
  Tile<64, D> q[stages], d_o[stages];
  Tile<64, tile_keys> p, ds;
  LoadBarrier<group_threads> loaded;
};

/// Five products for each 64 rows. dK and dV stay in registers for a whole run, and take P and dS, transposed, from
/// shared memory. Two blocks share a processor. On Hopper dQ comes first, and runs while the warps meet. With one
/// stage it comes last: it needs neither q nor dO, so the next rows arrive meanwhile.
template <int D>
__global__ void __launch_bounds__(group_threads, 2) differentiate_tiles(const __grid_constant__ Parameters<D> p) {
  auto& shared = ptx::shared_memory<Memory<D>>();
  const Lists& lists = p.slab.lists;
  const int row = 16 * warp_index();
  if (threadIdx.x == 0) shared.loaded.init();
  __syncthreads();
  unsigned runs = 0;
  Run::for_each(p.slab, [&](const Run& run) {
    if constexpr (!on_hopper) __syncthreads();  // for the last run's dQ
    shared.keys.fetch(p.k, p.v, run, shared.loaded);
    // Returns the statistics of the lane's row. One that only stands in gets no weight.
    const auto fetch = [&](const GatheredRows& rows, int first) {
      const int index = rows.index(lists, run);
      if (first < run.rows) {
        gather(shared.q[first / 64 % stages], row, p.q, index);
        gather(shared.d_o[first / 64 % stages], row, p.d_o, index);
      }
      const float2 statistics = first + row + lane_index() % 16 < run.rows ? p.statistics[index] : float2{INFINITY, 0};
      __syncwarp();
      return statistics;
    };
    const auto meet = [] {
      ptx::wait_for_copies();
      publish_stores();
      __syncthreads();
    };
    GatheredRows rows(lists, run, row), next(lists, run, 64 + row);
    float2 statistics = fetch(rows, 0);
    WarpTile<16, D> dk, dv;
    meet();
    [[maybe_unused]] float2 next_statistics = on_hopper ? fetch(next, 64) : float2{};
    shared.keys.wait(run, shared.loaded, runs++);

    for (int first = 0; first < run.rows; first += 64) {
      const auto q = view(shared.q[first / 64 % stages]), d_o = view(shared.d_o[first / 64 % stages]);
      WarpTile<16, tile_keys> s, dp;
      start_product(s, q, view(shared.keys.k).transposed());
      if constexpr (on_hopper) start_product(dp, d_o, view(shared.keys.v).transposed());
      // The rows that this step will fetch.
      const GatheredRows ahead(lists, run, first + 64 * stages + row);
      float lse2[2], delta[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        lse2[r] = __shfl_sync(~0U, statistics.x, s.row(r));
        delta[r] = __shfl_sync(~0U, statistics.y, s.row(r));
      }
      finish<1>(s);
      rows.hide(s, run);
      s.for_each([&](float& x, int r, int /*c*/) { x = softmax_weight(x, p.scale2, lse2[r]); });
      store(shared.p, row, rounded(s));
      if constexpr (!on_hopper) {  // for want of registers, P and dS wait in shared memory
        start_product(dp, d_o, view(shared.keys.v).transposed());
        __syncwarp();
        s = widened(load_rows(shared.p, row));
      }
      finish_after<0>(s, dp);
      dp.for_each([&](float& x, int r, int c) { x = s.at[r][c] * (x - delta[r]); });
      Fragments<tile_keys> ds = rounded(dp);
      store(shared.ds, row, ds);
      publish_stores();
      const auto add_to_keys = [&] {
        __syncthreads();
        start_adding(dv, view(shared.p).transposed(), d_o);
        start_adding(dk, view(shared.ds).transposed(), q);
      };
      const auto write_dq = [&](const auto& share, int col) {
        BFloat16* to = p.partial_dq + (p.slab.partial_row(run.first) + first + row) * D + col;
        store<true>({to, D, run.rows - first - row}, share, shared.p, row);
      };
      WarpTile<16, result_cols<D>> dq;
      if constexpr (on_hopper) {
        start_product(dq, ds, view(shared.keys.k));
        add_to_keys();
        finish<2>(dq);
        Fragments<D> share = rounded(dq);
        finish_after<0>(share, dv, dk);
        meet();
        statistics = std::exchange(next_statistics, fetch(ahead, first + 128));
        write_dq(share, 0);
      } else {
        add_to_keys();
        __syncthreads();
        statistics = fetch(ahead, first + 64);
#pragma unroll 1
        for (int col = 0; col < D; col += result_cols<D>) {
          start_product(dq, view(shared.ds), view(shared.keys.k).template cols<result_cols<D>>(col));
          write_dq(rounded(dq), col);
        }
        ptx::wait_for_copies();
        __syncwarp();  // S and dP read only the warp's own rows
      }
      rows = on_hopper ? next : ahead, next = ahead;
    }
    BFloat16* kv = p.kv_of(run.list, static_cast<int>(blockIdx.x)) + row * D;
    store<true>({kv, D, 16}, rounded(dk), shared.p, row);
    store<true>({kv + tile_keys * D, D, 16}, rounded(dv), shared.p, row);
  });
}

template <int D>
__global__ void __launch_bounds__(256) merge_dq(const __grid_constant__ Parameters<D> p) {
  constexpr int at_once = 8;
  const Merger<D> own(p.slab);
  if (!own.exists) return;
  const Index element = own.row * D + own.channel;
  const auto compressed = Pack<BFloat16>::load(p.dq + element), recent = Pack<BFloat16>::load(p.window_dq + element);
  float sum[8] = {};
  for (int slot = 0; slot < p.slab.lists.slots; slot += at_once) {
    Pack<BFloat16> parts[at_once] = {};
#pragma unroll
    for (int i = 0; i < at_once; ++i) {
      const Index row = own.partial_row(slot + i);
      if (row >= 0) parts[i] = Pack<BFloat16>::load(p.partial_dq + row * D + own.channel);
    }
#pragma unroll
    for (int i = 0; i < 8 * at_once; ++i) sum[i % 8] += parts[i / 8][i % 8];
  }
  store_whole(p.dq + element,
              make_pack<BFloat16, 8>([&](int c) { return compressed[c] + p.scale * sum[c] + recent[c]; }));
}

/// A thread takes 8 channels of dK or dV, and adds up the runs of its tile in the order of the list.
template <int D>
__global__ void __launch_bounds__(256) merge_kv(const __grid_constant__ Parameters<D> p) {
  constexpr int blocks_per_tile = Parameters<D>::kv_size / (256 * 8);
  const Slab& slab = p.slab;
  const Lists& lists = slab.lists;
  const int element = static_cast<int>(blockIdx.x % blocks_per_tile * 256 + threadIdx.x) * 8;
  const int tile = static_cast<int>(blockIdx.x / blocks_per_tile % lists.tiles);
  const int head = slab.first_section / lists.head_sections() + blockIdx.x / blocks_per_tile / lists.tiles;
  const TokenRange all{head * lists.head_sections(), (head + 1) * lists.head_sections()};
  const TokenRange here = all & TokenRange{slab.first_section, slab.end_section};
  const TokenRange keys = lists.keys[tile];
  const int token = keys.begin + element / D % tile_keys;
  if (token >= keys.end) return;

  float* carried = p.carried_kv + Index{tile} * p.kv_size + element;
  auto sum = here.begin > all.begin ? Pack<float, 8>::load(carried) : Pack<float, 8>{};
  for (int section = here.begin; section < here.end; ++section) {
    const int list = lists.first_list(section) + tile;
    const int begin = lists.starts[list] - slab.first_place(), end = lists.starts[list + 1] - slab.first_place();
    if (begin == end) continue;
#pragma unroll 4
    for (int block = begin / slab.span; block <= (end - 1) / slab.span; ++block) {
      const auto part = Pack<BFloat16>::load(p.kv_of(list, block) + element);
#pragma unroll
      for (int c = 0; c < 8; ++c) sum[c] += part[c];
    }
  }
  if (here.end < all.end) return sum.store(carried);

  const bool is_key = element < tile_keys * D;
  const Heads<BFloat16>& to = is_key ? p.dk : p.dv;
  if (!to.data) return;
  store_whole(to.at(head / lists.heads, token, head % lists.heads) + element % D,
              make_pack<BFloat16, 8>([&](int c) { return is_key ? p.scale * sum[c] : sum[c]; }));
}

template <int D>
void run(Stream stream, const Lists& lists, const SelectionTensors& t, const SelectionGradients& g) {
  constexpr Index kv_size = Parameters<D>::kv_size;
  const std::vector<Slab> slabs = Slab::cut(lists, Index{600} << 20, 2 * D, 2 * kv_size, 2048);
  const Slab& largest = slabs[0];
  const Buffer partial_dq = empty({Index{largest.places()} * lists.group, D}, t.q.options());
  const Buffer partial_kv = empty({lists.first_list(largest.end_section) + largest.blocks(), kv_size}, t.q.options());
  const Index carried_tiles = largest.end_section < lists.head_sections() ? lists.tiles : 0;
  const Buffer carried_kv = empty({carried_tiles, kv_size}, t.q.options(DType::fp32));
  Parameters<D> p{.slab = largest,
                  .k = {t.k},
                  .v = {t.v},
                  .q = t.q.data<BFloat16>(),
                  .d_o = g.d_o.data<BFloat16>(),
                  .window_dq = g.window_dq.data<BFloat16>(),
                  .statistics = reinterpret_cast<const float2*>(g.statistics.data<float>()),
                  .scale = t.scale,
                  .scale2 = t.scale * std::numbers::log2e_v<float>,
                  .partial_dq = partial_dq.data<BFloat16>(),
                  .partial_kv = partial_kv.data<BFloat16>(),
                  .carried_kv = carried_kv.data<float>(),
                  .dq = g.dq.data<BFloat16>(),
                  .dk = heads_of<BFloat16>(g.dk),
                  .dv = heads_of<BFloat16>(g.dv)};
  for (const Slab& slab : slabs) {
    p.slab = slab;
    launch(differentiate_tiles<D>, {slab.blocks(), group_threads, sizeof(Memory<D>)}, stream, p);
    if (p.dq) launch(merge_dq<D>, Merger<D>::grid(slab), stream, p);
    const Index heads = ceil_div(slab.end_section - slab.first_section, lists.head_sections());
    launch(merge_kv<D>, per_item(heads * lists.tiles * kv_size / 8), stream, p);
  }
}

}  // namespace
}  // namespace pb::cuda::PB_PATH

namespace pb::cuda {

template <>
void selection_vjp<PB_PATH::path>(Stream stream, const Lists& lists, const SelectionTensors& t,
                                  const SelectionGradients& gradients) {
  (t.q.size(3) == 64 ? PB_PATH::run<64> : PB_PATH::run<128>)(stream, lists, t, gradients);
}

}  // namespace pb::cuda
