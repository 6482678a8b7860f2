// The `Factors` of each chunk, where a head has one decay. See kda_chunkwise.cuh and kda_head_decay.cuh.
//
// A warpgroup takes a chunk, a panel of q and k at a time. While the tensor cores add it to Q K^T and K K^T, each
// thread scales the 16-byte pieces that it loaded, and writes them out.
#include <pullback/backends/cuda/kda/kda_head_decay.cuh>
#include <pullback/backends/cuda/kda/kda_inverse.cuh>

namespace pb::cuda::PB_PATH {
namespace {

constexpr int stages = 2;

struct Parameters {
  Problem a;
  Heads<const BFloat16> q, k;
  const float* g;
  const BFloat16* beta;
};

struct Inputs {
  Tile<chunk_size, panel_size> q, k;
};

struct Memory {
  union {
    Inputs inputs[stages];
    ChunkMatrices matrices;
  };
  alignas(8) float logs[chunk_size];
};

/// Writes Qg, Kg and Kd of one panel.
__device__ __forceinline__ void write_decayed(Inputs& from, const float* logs, float scale, Panel& qg, Panel& kg,
                                              Panel& kd) {
  const int row = static_cast<int>(threadIdx.x / 8), piece = static_cast<int>(threadIdx.x % 8);
#pragma unroll
  for (int first = 0; first < chunk_size; first += group_threads / 8) {
    const auto write = [&](Panel& to, const Pack<BFloat16>& x, float factor) {
      store_whole(to.chunk_at(row, piece, first, 0), make_pack<BFloat16, 8>([&](int c) { return factor * x[c]; }));
    };
    const auto q = *reinterpret_cast<Pack<BFloat16>*>(from.q.chunk_at(row, piece, first, 0));
    const auto k = *reinterpret_cast<Pack<BFloat16>*>(from.k.chunk_at(row, piece, first, 0));
    const float log = logs[first + row], through = fast_exp2(log);
    write(qg, q, scale * through);
    write(kg, k, through);
    write(kd, k, fast_exp2(logs[chunk_size - 1] - log));
  }
}

__global__ void __launch_bounds__(group_threads, on_hopper ? 4 : 3)
    factorize_by_head(const __grid_constant__ Parameters p) {
  auto& shared = ptx::shared_memory<Memory>();
  const Problem& a = p.a;
  const int slot = static_cast<int>(blockIdx.x / a.heads), head = static_cast<int>(blockIdx.x % a.heads);
  const Span chunk = a.chunks.chunk(slot);
  if (chunk.count == 0) return;
  const Factors f{a.key_panels};
  Panel* const out = a.factors + a.factors_before(blockIdx.x);
  float* const scales = a.scales + a.scales_before(blockIdx.x);

  const auto fetch = [&](int panel) {
    const auto rows = [&](const Heads<const BFloat16>& from) -> GlobalRows<const BFloat16> {
      return {from.at(chunk.batch, chunk.first, head / a.group) + panel_size * panel, from.token_stride, chunk.count,
              a.key_size - panel_size * panel};
    };
    if (panel < a.key_panels) {
      shared.inputs[panel % stages].q.load_async<group_threads>(rows(p.q));
      shared.inputs[panel % stages].k.load_async<group_threads>(rows(p.k));
    }
    ptx::commit_copies();  // if need be an empty group, so that the same count serves each panel
  };
#pragma unroll
  for (int panel = 0; panel < stages; ++panel) fetch(panel);

  const auto of_token = [&](const auto* values, int token) {
    const Index place = (Index{chunk.batch} * a.chunks.tokens + chunk.first + token) * a.heads + head;
    return token < chunk.count ? convert<float>(values[place]) : 0;
  };
  using Rows = WarpTile<16, chunk_size>;
  const int first = 16 * warp_index(), row = first + Rows::row(0);
  const float beta[2]{of_token(p.beta, row), of_token(p.beta, row + 8)};
  if (const int token = 2 * lane_index(); first == 0) {
    const Pack<float, 2> logs = chunk_logs(of_token(p.g, token), of_token(p.g, token + 1));
    logs.store(shared.logs + token);
    logs.store(scales + a.logs_in_scales() + token);
  }

  Rows qk, kk;
#pragma unroll 1
  for (int panel = 0; panel < a.key_panels; ++panel) {
    Inputs& inputs = shared.inputs[panel % stages];
    ptx::wait_for_groups<stages - 1>();
    publish_stores();
    __syncthreads();
    start_adding(qk, view(inputs.q), view(inputs.k).transposed());
    start_adding(kk, view(inputs.k), view(inputs.k).transposed());
    write_decayed(inputs, shared.logs, a.scale, out[f.qg(panel)], out[f.kg(panel)], out[f.kd(panel)]);
    finish<0>(qk, kk);
    __syncthreads();
    fetch(panel + stages);
  }

  const float gamma = fast_exp2(shared.logs[chunk_size - 1]);
  for (int i = chunk_size + static_cast<int>(threadIdx.x); i < a.logs_in_scales(); i += group_threads)
    scales[i] = gamma;
  if (Rows::col(0) == 0) scales[row] = beta[0], scales[row + 8] = beta[1];
  decay_below_diagonal<true>(qk, first, shared.logs, {a.scale, a.scale});
  decay_below_diagonal(kk, first, shared.logs, beta);
  Inverse::Rows l;
  kk.for_each([&](float x, int r, int c) { l[c / 4].at[r][c % 4] = x; });
  shared.matrices.write(l, qk, out + f.m_transposed(0));
}

}  // namespace
}  // namespace pb::cuda::PB_PATH

namespace pb::cuda::chunkwise {

template <>
void Kernels<PB_PATH::path>::make_head_factors(Stream stream, const Problem& a, const Tensors& t) {
  using namespace PB_PATH;
  launch(factorize_by_head, {a.items(), group_threads, sizeof(Memory)}, stream,
         {a, heads_of<const BFloat16>(t.q), heads_of<const BFloat16>(t.k), t.g.data<float>(), t.beta.data<BFloat16>()});
}

}  // namespace pb::cuda::chunkwise
