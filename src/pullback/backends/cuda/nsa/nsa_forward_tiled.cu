// The selection's forward, and the mix of the three branches. See nsa_fused.cuh.
#include <pullback/backends/cuda/nsa/nsa_slabs.cuh>

namespace pb::cuda::PB_PATH {
namespace {

constexpr int groups = 2, threads = groups * group_threads, stride = 64 * groups;

template <int D>
struct Parameters {
  Slab slab;
  TileMap<tile_keys, D> k, v;
  const BFloat16 *q, *gate_logits;
  float scale2;
  BFloat16* partial;      ///< [row][D]: P V, before P is normalised.
  float2* partial_scale;  ///< [row]: the shift of its exponents, in base 2, and the total of its weights.
  BFloat16 *branches, *o;
  float* lse;
  Index branch_size;
};

template <int D>
struct Memory {
  RunKeys<D, threads> keys;
  Tile<64, D> q[groups][2];
  LoadBarrier<threads> loaded;
};

/// One tile of keys needs no running softmax. Each warp gathers, multiplies and writes its own rows, so the warps meet
/// only between runs; and four warpgroups share a processor, to fill each other's waits.
template <int D>
__global__ void __launch_bounds__(threads, 2) attend_to_tiles(const __grid_constant__ Parameters<D> p) {
  auto& shared = ptx::shared_memory<Memory<D>>();
  const Lists& lists = p.slab.lists;
  const int group = group_index(), row = 16 * (warp_index() % group_warps);
  if (threadIdx.x == 0) shared.loaded.init();
  unsigned runs = 0;
  Run::for_each(p.slab, [&](const Run& run) {
    __syncthreads();
    shared.keys.fetch(p.k, p.v, run, shared.loaded);
    const auto fetch = [&](const GatheredRows& rows, int first) {
      if (first < run.rows) gather(shared.q[group][first / stride % 2], row, p.q, rows.index(lists, run));
      ptx::commit_copies();
    };
    const int start = 64 * group;
    GatheredRows rows(lists, run, start + row), next(lists, run, start + stride + row);
    fetch(rows, start);
    fetch(next, start + stride);
    shared.keys.wait(run, shared.loaded, runs++);

    for (int first = start; first < run.rows; first += stride) {
      Tile<64, D>& stage = shared.q[group][first / stride % 2];
      ptx::wait_for_groups<1>();
      __syncwarp();
      WarpTile<16, tile_keys> s;
      if constexpr (on_hopper) {
        start_product(s, load_rows(stage, row), view(shared.keys.k).transposed());  // or the warps would have to meet
      } else {
        start_product(s, view(stage), view(shared.keys.k).transposed());
      }
      const GatheredRows after_next(lists, run, first + 2 * stride + row);
      finish<0>(s);
      rows.hide(s, run);
      float shift[2]{-INFINITY, -INFINITY}, total[2] = {};
      s.for_each([&](float x, int r, int /*c*/) { shift[r] = fmaxf(shift[r], x); });
#pragma unroll
      for (float& largest : shift) largest = warp_reduce<Max, 4>(largest) * p.scale2;
      s.for_each([&](float& x, int r, int /*c*/) { total[r] += x = softmax_weight(x, p.scale2, shift[r]); });
      Fragments<tile_keys> weights = rounded(s);
      const Index partial_row = p.slab.partial_row(run.first) + first + row;
      const int count = run.rows - first - row, half = lane_index() % 4, own_row = s.row(0) + 8 * half;
#pragma unroll 1
      for (int col = 0; col < D; col += result_cols<D>) {
        WarpTile<16, result_cols<D>> o;
        start_product(o, weights, view(shared.keys.v).template cols<result_cols<D>>(col));
        if (col == 0) {
#pragma unroll
          for (float& sum : total) sum = warp_reduce<Sum, 4>(sum);
          const float2 scale = half == 0 ? float2{shift[0], total[0]} : float2{shift[1], total[1]};
          if (half < 2 && own_row < count) p.partial_scale[partial_row + own_row] = scale;
          __syncwarp();
        }
        finish<0>(o);
        store<true>({p.partial + partial_row * D + col, D, count}, rounded(o), stage, row);
      }
      fetch(after_next, first + 2 * stride);
      rows = next, next = after_next;
    }
  });
}

template <int D>
__global__ void __launch_bounds__(256, 4) merge_and_mix(const __grid_constant__ Parameters<D> p) {
  constexpr int at_once = 8;
  const Merger<D> own(p.slab);
  const Lists& lists = p.slab.lists;
  float sum[8] = {}, shift = -FLT_MAX, total = 0;
  for (int slot = 0; slot < lists.slots; slot += at_once) {
    // Each of 8 neighbouring lanes looks after one slot for all of them.
    const int row = own.exists ? own.partial_row(slot + lane_index() % at_once) : -1;
    const float2 scale = row < 0 ? float2{-INFINITY, 0} : p.partial_scale[row];
    Pack<BFloat16> parts[at_once] = {};
#pragma unroll
    for (int i = 0; i < at_once; ++i) {
      const Index from = __shfl_sync(~0U, row, i, at_once);
      if (from >= 0) parts[i] = Pack<BFloat16>::load(p.partial + from * D + own.channel);
    }
    const float largest = fmaxf(shift, warp_reduce<Max, at_once>(scale.x));
    const float factor = fast_exp2(shift - largest), own_weight = fast_exp2(scale.x - largest);
    shift = largest;
    total = fmaf(total, factor, warp_reduce<Sum, at_once>(own_weight * scale.y));
#pragma unroll
    for (float& x : sum) x *= factor;
#pragma unroll
    for (int i = 0; i < at_once; ++i) {
      const float weight = __shfl_sync(~0U, own_weight, i, at_once);
#pragma unroll
      for (int c = 0; c < 8; ++c) sum[c] = fmaf(weight, parts[i][c], sum[c]);
    }
  }

  if (!own.exists) return;
  const Index element = own.row * D + own.channel;
  const auto compressed = Pack<BFloat16>::load(p.branches + element);
  const auto recent = Pack<BFloat16>::load(p.branches + 2 * p.branch_size + element);
  const float normalizer = total == 0 ? 0 : 1 / total;
  float gate[3];
#pragma unroll
  for (int b = 0; b < 3; ++b) gate[b] = 1 / (1 + __expf(-convert<float>(p.gate_logits[3 * own.row + b])));
  store_whole(p.branches + p.branch_size + element, make_pack<BFloat16, 8>([&](int c) { return sum[c] * normalizer; }));
  store_whole(p.o + element, make_pack<BFloat16, 8>([&](int c) {
                return gate[0] * compressed[c] + gate[1] * (sum[c] * normalizer) + gate[2] * recent[c];
              }));
  if (own.channel > 0) return;
  p.lse[p.branch_size / D + (Index{own.batch} * lists.heads * lists.group + own.head) * lists.tokens + own.token] =
      total == 0 ? INFINITY : (shift + __log2f(total)) * std::numbers::ln2_v<float>;
}

template <int D>
void run(Stream stream, const Lists& lists, const SelectionTensors& t, const Buffer& branches, const Buffer& lse,
         const Buffer& o) {
  const std::vector<Slab> slabs = Slab::cut(lists, Index{1} << 30, 2 * D, 0, 2048);
  const Index rows = Index{slabs[0].places()} * lists.group;
  const Buffer partial = empty({rows, D}, t.q.options()), scales = empty({rows, 2}, lse.options());
  Parameters<D> p{.slab = slabs[0],
                  .k = {t.k},
                  .v = {t.v},
                  .q = t.q.data<BFloat16>(),
                  .gate_logits = t.gate_logits.data<BFloat16>(),
                  .scale2 = t.scale * std::numbers::log2e_v<float>,
                  .partial = partial.data<BFloat16>(),
                  .partial_scale = reinterpret_cast<float2*>(scales.data<float>()),
                  .branches = branches.data<BFloat16>(),
                  .o = o.data<BFloat16>(),
                  .lse = lse.data<float>(),
                  .branch_size = o.numel()};
  for (const Slab& slab : slabs) {
    p.slab = slab;
    launch(attend_to_tiles<D>, {slab.blocks(), threads, sizeof(Memory<D>)}, stream, p);
    launch(merge_and_mix<D>, Merger<D>::grid(slab), stream, p);
  }
}

}  // namespace
}  // namespace pb::cuda::PB_PATH

namespace pb::cuda {

template <>
void select_and_mix<PB_PATH::path>(Stream stream, const Lists& lists, const SelectionTensors& t, const Buffer& branches,
                                   const Buffer& lse, const Buffer& o) {
  (t.q.size(3) == 64 ? PB_PATH::run<64> : PB_PATH::run<128>)(stream, lists, t, branches, lse, o);
}

}  // namespace pb::cuda
