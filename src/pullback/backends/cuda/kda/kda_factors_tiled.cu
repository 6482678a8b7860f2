// The `Factors` of each chunk, where each channel has a decay of its own. See kda_chunkwise.cuh.
//
// A warp takes 16 tokens, in the layout of mma.sync's operands: so the levels within them never leave the registers,
// and a shuffle brings the total of the other half. The order of the channels in a dot product is free, so a lane takes
// 8 neighbours, which is 16 bytes of q. The warps meet once for every 32 channels, to pass on their keys and totals.
#include <pullback/backends/cuda/kda/kda_inverse.cuh>
#include <pullback/backends/cuda/kit/occupancy.cuh>
#include <pullback/backends/cuda/reduce.cuh>

namespace pb::cuda::PB_PATH {
namespace {

constexpr int warps = chunk_size / 16, threads = 32 * warps, slab = 32;
/// How many slabs are on their way at once. With two, a card with 99 KB of shared memory holds two blocks.
constexpr int stages = 2;

struct Parameters {
  Problem a;
  Heads<const BFloat16> q, k;
  Heads<const float> g;
  const BFloat16* beta;
  Gate gate;
};

/// A slab as the threads will use it: [8 tokens][thread].
struct Inputs {
  Pack<BFloat16> q[2][threads], k[2][threads];
  Pack<float> g[2][2][threads];
};

/// A thread's share of the loads, from one slab to the next. Tokens and channels past the end read as zeros, which
/// decay nothing and write nothing.
class Loads {
 public:
  Loads() = default;
  __device__ __forceinline__ Loads(const Parameters& p, const Span& chunk, int head, int row) {
    const int token = chunk.first + row, key_head = head / p.a.group, part = lane_index() % 4;
    q_ = p.q.at(chunk.batch, token, key_head) + 8 * part;
    k_ = p.k.at(chunk.batch, token, key_head) + 8 * part;
    decays_ = p.gate ? static_cast<const void*>(p.gate.x.at(chunk.batch, token, head) + 8 * part)
                     : p.g.at(chunk.batch, token, head) + 4 * part;
  }

  /// Of the channels from `first`.
  __device__ __forceinline__ void start(const Parameters& p, int head, int first, const bool (&real)[2],
                                        Inputs& to) const {
    const int thread = static_cast<int>(ptx::thread_in_block()), part = thread % 4, left = p.a.key_size - first;
    const bool inside = 8 * part < left;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      ptx::copy_async(&to.q[h][thread], q_ + first + 8 * h * p.q.token_stride, real[h] && inside);
      ptx::copy_async(&to.k[h][thread], k_ + first + 8 * h * p.k.token_stride, real[h] && inside);
    }
    if (p.gate) {
      const BFloat16* const x = static_cast<const BFloat16*>(decays_) + first;
      const float* const bias = p.gate.dt_bias + Index{head} * p.a.key_size + first + 8 * part;
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        ptx::copy_async(&to.g[h][0][thread], x + 8 * h * p.gate.x.token_stride, real[h] && inside);
        ptx::copy_async(&to.g[h][1][thread], bias + 4 * h, inside);
      }
      return;
    }
    const float* const g = static_cast<const float*>(decays_) + first;
#pragma unroll
    for (int n = 0; n < 4; ++n) {  // for a neighbour, so that each instruction takes whole sectors
      const int h = n / 2, i = n % 2, owner = thread - part + 2 * i + part / 2;
      ptx::copy_async(&to.g[h][part % 2][owner], g + 8 * h * p.g.token_stride + 16 * i,
                      real[h] && 16 * i + 4 * part < left);
    }
  }

 private:
  const BFloat16 *q_, *k_;
  const void* decays_;  ///< g, or with a gate x.
};

struct Memory {
  struct Slabs {
    Inputs inputs[stages];
    Loads loads[threads];  ///< The levels leave no registers for them.
  };
  struct Passed {
    Pack<BFloat16> keys[warps - 1][2][32];
    Pack<float, 8> totals[warps][4];
  };

  union {
    Slabs slabs;
    ChunkMatrices matrices;
  };
  Passed passed[2];
};

/// A lane's 8 channels of one token, decayed within the block of the level reached.
struct Token {
  float q[8], k[8];  ///< From the block's start, through the token.
  float key[8];      ///< From after the token, to the block's end.
  float total[8];

  __device__ __forceinline__ void follow(const float (&earlier)[8]) {
#pragma unroll
    for (int c = 0; c < 8; ++c) q[c] *= earlier[c], k[c] *= earlier[c];
  }
  __device__ __forceinline__ void precede(const float (&later)[8]) {
#pragma unroll
    for (int c = 0; c < 8; ++c) key[c] *= later[c];
  }
};

__device__ __forceinline__ Pack<BFloat16> packed(const float (&values)[8]) {
  return make_pack<BFloat16, 8>([&](int c) { return values[c]; });
}

/// A lane's share of the products of 8 tokens with 8 keys.
struct Dots {
  float qk[2] = {}, kk[2] = {};

  __device__ __forceinline__ void add(const Token& rows, const Pack<BFloat16>& keys) {
    const Pack<BFloat16> q = packed(rows.q), k = packed(rows.k);
#pragma unroll
    for (int i = 0; i < 4; i += 2) {
      const std::uint32_t both[4]{q.pairs[i], k.pairs[i], q.pairs[i + 1], k.pairs[i + 1]};
      ptx::mma(qk[0], qk[1], kk[0], kk[1], both, keys.pairs[i], keys.pairs[i + 1]);
    }
  }
};

/// A warp's 16 rows of Aqk and Akk, by where the columns lie. An index h is a half of the 16.
struct Rows {
  float own[2] = {};          ///< [h]: q . k
  Dots near[2][3];            ///< [h][level], within the half
  Dots across;                ///< The later half with the earlier.
  Dots far[warps - 1][2][2];  ///< [an earlier warp][h][its half]

  /// Lane values for rows h and the 8 columns from `column`; zeros above the diagonal.
  __device__ __forceinline__ Dots at(int warp, int h, int column) const {
    const int row = lane_index() / 4, other = column / 16, half = column / 8 % 2;
    if (other < warps - 1 && other < warp) return far[other][h][half];
    if (other > warp || half > h) return {};
    if (half < h) return across;
    Dots dots;
#pragma unroll
    for (int e = 0; e < 2; ++e) {
      const int col = lane_index() % 4 * 2 + e;
#pragma unroll
      for (int level = 0; level < 3; ++level) {
        if (row < col || (row ^ col) >> level != 1) continue;
        dots.qk[e] = near[h][level].qk[e];
        dots.kk[e] = near[h][level].kk[e];
      }
      if (row == col) dots.qk[e] = own[h];
    }
    return dots;
  }
};

/// Takes a token through the levels within its 8.
__device__ __forceinline__ void climb(Token& t, Dots (&near)[3]) {
#pragma unroll
  for (int level = 0; level < 3; ++level) {
    near[level].add(t, packed(t.key));
    const unsigned is_later = threadIdx.x & 4 << level;
#pragma unroll
    for (int c = 0; c < 8; ++c) {
      const float other = __shfl_xor_sync(~0U, t.total[c], 4 << level);
      // As a choice between factors, this would take two instructions more.
      asm("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p mul.f32 %0, %0, %3; @p mul.f32 %1, %1, %3; @!p mul.f32 %2, %2, %3; "
          "}"
          : "+f"(t.q[c]), "+f"(t.k[c]), "+f"(t.key[c])
          : "f"(other), "r"(is_later));
      t.total[c] *= other;
    }
  }
}

/// With a gate, a thread's places for g arrive holding x in [h][0], and the two halves of its dt_bias in [h][1].
__device__ __forceinline__ void apply_gate(const Gate& gate, float rate, Pack<float> (&g)[2][2][threads],
                                           const bool (&real)[2]) {
  const Pack<float> bias[2]{g[0][1][threadIdx.x], g[1][1][threadIdx.x]};
  gate.with_curve(rate, [&](auto curve) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const Pack<float> bits = g[h][0][threadIdx.x];
      Pack<BFloat16> x;
      memcpy(&x, &bits, sizeof(x));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        g[h][i][threadIdx.x] = make_pack<float, 4>([&](int c) {
          const float value = curve(x[4 * i + c] + bias[i][c]);
          return real[h] ? value : 0;
        });
      }
    }
  });
}

__global__ void __launch_bounds__(threads, blocks_to_fit(3, 2)) factorize(const __grid_constant__ Parameters p) {
  auto& shared = ptx::shared_memory<Memory>();
  const Problem& a = p.a;
  const int slot = static_cast<int>(blockIdx.x / a.heads), head = static_cast<int>(blockIdx.x % a.heads);
  const Span chunk = a.chunks.chunk(slot);
  if (chunk.count == 0) return;
  const Factors f{a.key_panels};
  Panel* const out = a.factors + a.factors_before(blockIdx.x);
  float* const scales = a.scales + a.scales_before(blockIdx.x);
  const int thread = static_cast<int>(threadIdx.x), warp = warp_index(), lane = thread % 32, part = lane % 4;
  const int row = 16 * warp + lane / 4, slabs = (a.key_size + slab - 1) / slab;
  const bool real[2]{row < chunk.count, row + 8 < chunk.count};

  shared.slabs.loads[thread] = {p, chunk, head, row};
  const auto fetch_slab = [&](int s) {
    if (s < slabs)
      Loads{shared.slabs.loads[ptx::thread_in_block()]}.start(p, head, slab * s, real, shared.slabs.inputs[s % stages]);
    ptx::commit_copies();  // if need be an empty group, so that the same count serves each slab
  };
#pragma unroll
  for (int s = 0; s < stages; ++s) fetch_slab(s);
  float beta[2];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    const Index token = Index{chunk.batch} * a.chunks.tokens + chunk.first + row + 8 * h;
    beta[h] = real[h] ? convert<float>(p.beta[token * a.heads + head]) : 0;
  }

  const float rate = p.gate ? expf(p.gate.a_log[head]) : 0;
  Rows rows;
#pragma unroll 1
  for (int s = 0; s < slabs; ++s) {
    Inputs& inputs = shared.slabs.inputs[s % stages];
    ptx::wait_for_groups<stages - 1>();
    __syncwarp();
    if (p.gate) apply_gate(p.gate, rate, inputs.g, real);
    Token t[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const auto q = inputs.q[h][thread], k = inputs.k[h][thread];
      const Pack<float> g[2]{inputs.g[h][0][thread], inputs.g[h][1][thread]};
#pragma unroll
      for (int c = 0; c < 8; ++c) {
        const float decay = fast_exp(g[c / 4][c % 4]), query = a.scale * q[c];
        rows.own[h] = fmaf(query, k[c], rows.own[h]);
        t[h].q[c] = query * decay, t[h].k[c] = k[c] * decay, t[h].key[c] = k[c], t[h].total[c] = decay;
      }
      climb(t[h], rows.near[h]);
    }
    rows.across.add(t[1], packed(t[0].key));
    t[1].follow(t[0].total);
    t[0].precede(t[1].total);

    auto& passed = shared.passed[s % 2];
    if (lane < 4) passed.totals[warp][part] = make_pack<float, 8>([&](int c) { return t[0].total[c] * t[1].total[c]; });
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      if (warp < warps - 1) passed.keys[warp][h][lane] = packed(t[h].key);
    }
    __syncthreads();
    float gamma = 1;  // of channel `lane`
#pragma unroll
    for (int other = warps - 1; other >= 0; --other) {
      gamma *= passed.totals[other][lane / 8][lane % 8];
      const Pack<float, 8> total = passed.totals[other][part];
      if (other > warp) {
        t[0].precede(total.items);
        t[1].precede(total.items);
      } else if (other < warps - 1 && other < warp) {
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          rows.far[other][h][0].add(t[h], passed.keys[other][0][lane]);
          rows.far[other][h][1].add(t[h], passed.keys[other][1][lane]);
          t[h].follow(total.items);
        }
      }
    }
    fetch_slab(s + stages);
    if (warp == 0) scales[chunk_size + slab * s + lane] = gamma;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      store_whole(out[f.qg(s / 2)].chunk_at(row, part, 8 * h, s % 2 * 4), packed(t[h].q));
      store_whole(out[f.kg(s / 2)].chunk_at(row, part, 8 * h, s % 2 * 4), packed(t[h].k));
      store_whole(out[f.kd(s / 2)].chunk_at(row, part, 8 * h, s % 2 * 4), packed(t[h].key));
    }
  }
  if (slabs % 2 == 1) {  // the rest of the last panel
    if (warp == 0) scales[chunk_size + slab * slabs + lane] = 0;
    for (const int panel : {f.qg(slabs / 2), f.kg(slabs / 2), f.kd(slabs / 2)}) {
      for (const int half : {0, 8}) store_whole(out[panel].chunk_at(row, part, half, 4), Pack<BFloat16>{});
    }
  }

  Inverse::Rows l;
  WarpTile<16, chunk_size> aqk;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    rows.own[h] = warp_reduce<Sum, 4>(rows.own[h]);
    if (part == 0) scales[row + 8 * h] = beta[h];
#pragma unroll
    for (int c = 0; c < chunk_size / 4; ++c) {
      const Dots dots = rows.at(warp, h, c / 2 * 8);
      aqk.at[h][c] = dots.qk[c % 2];
      l[c / 4].at[h][c % 4] = beta[h] * dots.kk[c % 2];
    }
  }
  shared.matrices.write(l, aqk, out + f.m_transposed(0));
}

}  // namespace
}  // namespace pb::cuda::PB_PATH

namespace pb::cuda::chunkwise {

template <>
void Kernels<PB_PATH::path>::make_factors(Stream stream, const Problem& a, const Tensors& t) {
  using namespace PB_PATH;
  launch(factorize, {a.items(), threads, sizeof(Memory)}, stream,
         {a, heads_of<const BFloat16>(t.q), heads_of<const BFloat16>(t.k),
          t.gate ? Heads<const float>() : heads_of<const float>(t.g), t.beta.data<BFloat16>(), t.gate});
}

}  // namespace pb::cuda::chunkwise
