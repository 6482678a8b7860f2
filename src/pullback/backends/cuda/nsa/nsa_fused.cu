// The order of `nsa`'s kernels, and the gates' share of its backward. See nsa_fused.cuh.
#include <pullback/backends/cuda/nsa/block_means.h>

#include <pullback/backends/cuda/attention/attention.cuh>
#include <pullback/backends/cuda/nsa/nsa_fused.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {
namespace {

enum Branch : std::uint8_t { compression, selection, window, branch_count };

/// Thread i has token i and pooled key i.
__global__ void fill_masks(const NsaBlocks blocks, TokenRange* sequences, TokenRange* pooled, TokenRange* readers) {
  const auto i = static_cast<int>(thread_index());
  if (i < blocks.tokens) sequences[i] = blocks.sequence(i), pooled[i] = blocks.pooled(blocks.history(i));
  if (i < blocks.pooled_keys()) readers[i] = blocks.readers(i);
}

/// Of the two branches that `attention`'s kernels run.
struct Masks {
  Masks(Stream stream, const ops::Nsa& op, const NsaBlocks& blocks)
      : window(AttentionMask::of(blocks.tokens, blocks.tokens, true, op.window, nullptr)),
        compression(AttentionMask::of_blocks(blocks.tokens, blocks.size)) {
    if (!blocks.offsets) return;
    const int tokens = blocks.tokens;
    tables = empty({2 * tokens + blocks.pooled_keys(), 2}, op.cu_seqlens.options());
    auto *sequences = reinterpret_cast<TokenRange*>(tables.data<int>()), *pooled = sequences + tokens;
    launch(fill_masks, per_item(tokens), stream, blocks, sequences, pooled, pooled + tokens);
    window = AttentionMask::of(tokens, tokens, true, op.window, sequences);
    compression = AttentionMask::of_tables(tokens, blocks.pooled_keys(), pooled, pooled + tokens, window.padding);
  }

  AttentionMask window, compression;
  Buffer tables;
};

Tensor pooled_tiles(Stream stream, const Tensor& x, const NsaBlocks& blocks) {
  return tile_wide(block_means(stream, x, blocks, DType::bf16));
}

/// One of those two branches.
struct Dense {
  Branch branch;
  Tensor k, v;
  AttentionMask mask;

  AttentionArguments<BFloat16> arguments(const ops::Nsa& op, const Tensor& q) const {
    const Buffer o = op.branches.narrowed(0, branch, 1).reshaped(q.shape()), lse = op.lse.narrowed(0, branch, 1);
    return AttentionArguments<BFloat16>::of(q, k, v, o, lse, op.score_scale(), mask);
  }
};

Shape wide_shape(const Tensor& heads) { return heads.shape().slice(0, 3) + Shape{round_up(heads.size(3), 64)}; }

/// Stands for a result while it is computed with `tile_wide` heads.
class Wide {
 public:
  explicit Wide(const Buffer& result) : result_(result), wide_(result) {
    if (result.defined() && !fills_tiles(result)) wide_ = empty(wide_shape(result), result.options());
  }
  const Buffer& buffer() const { return wide_; }
  void finish() const {
    if (result_.defined() && !fills_tiles(result_))
      backend(Device::cuda).copy(result_, wide_.narrowed(3, 0, result_.size(3)));
  }

 private:
  Buffer result_, wide_;
};

struct Gates {
  const BFloat16 *d_o, *branches, *logits;
  const float* lse;
  AttentionMask mask;
  int tokens, heads, padded_tokens;
  Index rows, padded_rows;
  BFloat16* d_logits;
  float* dense;       ///< [compression or window][lse2 or delta][B, Hq, padded_tokens]
  float2* selection;  ///< [B, T, Hq]
};

/// Finds each branch's delta = dO . o_b, and from it the gate's gradient. Taking the log of the gate off lse scales P
/// by the gate, so all later kernels read dO as it is.
template <int D>
__global__ void __launch_bounds__(256) open_gates(const Gates g) {
  constexpr int lanes = D / 8;
  const auto number = static_cast<unsigned>(thread_index() / lanes), lane = threadIdx.x % lanes;
  const unsigned head = number % g.heads, token = number / g.heads % g.padded_tokens,
                 batch = number / g.heads / g.padded_tokens;
  const bool real = token < static_cast<unsigned>(g.mask.real_rows());
  const Index row = (Index{batch} * g.tokens + token) * g.heads + head, flat_head = Index{batch} * g.heads + head;
  float delta = 0;
#pragma unroll
  for (int b = 0; b < branch_count; ++b) {
    float dot = 0;
    if (real) {
      const auto d_o = Pack<BFloat16>::load(g.d_o + row * D + 8 * lane);
      const auto o = Pack<BFloat16>::load(g.branches + (b * g.rows + row) * D + 8 * lane);
#pragma unroll
      for (int c = 0; c < 8; ++c) dot = fmaf(d_o[c], o[c], dot);
    }
    dot = warp_reduce<Sum, lanes>(dot);
    if (lane == b) delta = dot;
  }
  if (lane >= branch_count) return;

  float lse2 = INFINITY;
  if (real) {
    const float logit = convert<float>(g.logits[3 * row + lane]), small = expf(-fabsf(logit));
    const float log_gate = fminf(logit, 0) - log1pf(small);
    lse2 = (g.lse[lane * g.rows + flat_head * g.tokens + token] - log_gate) * std::numbers::log2e_v<float>;
    if (g.d_logits) g.d_logits[3 * row + lane] = convert<BFloat16>(small / ((1 + small) * (1 + small)) * delta);
  }
  if (lane == selection) {
    if (real) g.selection[row] = {lse2, delta};
  } else {
    float* place = g.dense + lane * g.padded_rows + flat_head * g.padded_tokens + token;
    place[0] = lse2, place[g.padded_rows] = delta;
  }
}

bool takes_heads(const Tensor& q) {
  return q.dtype() == DType::bf16 && q.numel() > 0 && q.size(3) % 8 == 0 && q.size(3) <= 128;
}

SelectionTensors selection_of(const ops::Nsa& op, const Tensor& q) {
  return {q, tile_wide(op.ks), tile_wide(op.vs), op.gate_logits, static_cast<float>(op.score_scale())};
}

OwnedLists lists_of(Stream stream, const ops::Nsa& op) {
  return {stream, op.block_idx, op.q.size(2) / op.kc.size(2), NsaBlocks::of(op)};
}

}  // namespace

Tensor tile_wide(const Tensor& heads) {
  if (fills_tiles(heads)) return heads.is_dense() && heads.is_aligned() ? heads : heads.copy();
  const Tensor wide = zeros(wide_shape(heads), heads.options());
  assign(wide.narrowed(3, 0, heads.size(3)), heads.detached());
  return wide;
}

bool nsa_fuses(const ops::Nsa& op) {
  const Index tokens = op.q.size(1), block = op.block_size;
  const Index padded_rows = op.q.size(0) * (tokens + 2 * RowStatistics::padding) * op.q.size(2);
  const Index packed_lists = op.cu_seqlens.defined() ? op.cu_seqlens.numel() * op.q.size(2) : 0;
  const bool fits_ints = packed_lists < 1 << 26 && tokens < 1 << 25 && op.q.size(2) < 1 << 15 &&
                         padded_rows < 1 << 30 && op.block_idx.numel() < 1 << 30;
  return takes_heads(op.q) && (block == 16 || block == 32 || block == 64) && tokens >= block &&
         op.block_idx.size(3) <= 32 && op.block_idx.numel() > 0 && fits_ints;
}

bool nsa_select_fuses(const ops::NsaSelect& op) {
  const Index tokens = op.q.size(1);
  return takes_heads(op.q) && op.q.size(2) <= most_selecting_heads * op.kc.size(2) && tokens >= op.block_size &&
         tokens < 1 << 27 && op.top_k <= 32;
}

void nsa_fused(Stream stream, KernelPath path, ops::Nsa& op) {
  const bool on_hopper = path == KernelPath::sm90;
  const NsaBlocks blocks = NsaBlocks::of(op);
  const Masks masks(stream, op, blocks);
  const Tensor q = tile_wide(op.q);
  op.branches = empty({branch_count, q.size(0), q.size(1), q.size(2), q.size(3)}, q.options());
  op.lse = empty({branch_count, q.size(0), q.size(2), q.size(1)}, q.options(DType::fp32));
  const auto attend = [&](const Dense& dense) {
    const auto a = dense.arguments(op, q);
    on_hopper ? sm90::attention(stream, a, {q, dense.k, dense.v}) : attention_sm80(stream, a);
  };
  attend({compression, pooled_tiles(stream, op.kc, blocks), pooled_tiles(stream, op.vc, blocks), masks.compression});
  attend({window, tile_wide(op.kw), tile_wide(op.vw), masks.window});
  const Wide o(op.o);
  (on_hopper ? select_and_mix<KernelPath::sm90> : select_and_mix<KernelPath::sm80>)(stream, lists_of(stream, op),
                                                                                    selection_of(op, q), op.branches,
                                                                                    op.lse, o.buffer());
  o.finish();
}

void nsa_fused_vjp(Stream stream, KernelPath path, ops::Nsa& op) {
  const bool on_hopper = path == KernelPath::sm90;
  const NsaBlocks blocks = NsaBlocks::of(op);
  const Masks masks(stream, op, blocks);
  const Tensor q = tile_wide(op.q), d_o = tile_wide(op.o.grad);
  const Index batches = q.size(0), tokens = q.size(1), heads = q.size(2), padded = RowStatistics::length_for(tokens);
  const Index rows = batches * tokens * heads, padded_rows = batches * padded * heads;
  const Buffer dense_statistics = empty({4, padded_rows}, op.lse.options()),
               statistics = empty({rows, 2}, op.lse.options());
  launch(q.size(3) == 64 ? open_gates<64> : open_gates<128>, per_item(padded_rows * q.size(3) / 8), stream,
         {d_o.data<BFloat16>(), op.branches.data<BFloat16>(), op.gate_logits.data<BFloat16>(), op.lse.data<float>(),
          masks.window, static_cast<int>(tokens), static_cast<int>(heads), static_cast<int>(padded), rows, padded_rows,
          op.gate_logits.grad.data<BFloat16>(), dense_statistics.data<float>(),
          reinterpret_cast<float2*>(statistics.data<float>())});

  const auto dense_vjp = [&](const Dense& dense, const Buffer& dq, const Buffer& dk, const Buffer& dv) {
    auto a = dense.arguments(op, q);
    a.d_o = heads_of<const BFloat16>(d_o);
    float* lse2 = dense_statistics.data<float>() + dense.branch * padded_rows;
    a.statistics = {lse2, lse2 + padded_rows, padded};
    const Wide keys(dk), values(dv);
    a.dq = heads_of<BFloat16>(dq), a.dk = heads_of<BFloat16>(keys.buffer()), a.dv = heads_of<BFloat16>(values.buffer());
    if (on_hopper) {
      // A query sees so few tiles that an fp32 buffer for dq would cost more than the second scores.
      const Buffer workspace = zeros({sm90::attention_workspace(a, true)}, op.lse.options());
      sm90::attention_vjp(stream, a, {q, dense.k, dense.v, d_o}, true, workspace);
    } else {
      attention_sm80_vjp(stream, a);
    }
    keys.finish();
    values.finish();
  };
  const Wide dq(op.q.grad), dk(op.ks.grad), dv(op.vs.grad);
  const Buffer window_dq = dq.buffer().defined() ? empty(q.shape(), q.options()) : Tensor();

  const Index keys = blocks.pooled_keys();
  const auto pooled = [&](const Buffer& gradient) -> Buffer {
    return gradient.defined() ? empty({batches, keys, gradient.size(2), gradient.size(3)}, q.options()) : Tensor();
  };
  const Buffer pooled_dk = pooled(op.kc.grad), pooled_dv = pooled(op.vc.grad);
  dense_vjp({compression, pooled_tiles(stream, op.kc, blocks), pooled_tiles(stream, op.vc, blocks), masks.compression},
            dq.buffer(), pooled_dk, pooled_dv);
  if (pooled_dk.defined()) spread_means(stream, op.kc.grad, pooled_dk, blocks);
  if (pooled_dv.defined()) spread_means(stream, op.vc.grad, pooled_dv, blocks);
  dense_vjp({window, tile_wide(op.kw), tile_wide(op.vw), masks.window}, window_dq, op.kw.grad, op.vw.grad);
  (on_hopper ? selection_vjp<KernelPath::sm90>
             : selection_vjp<KernelPath::sm80>)(stream, lists_of(stream, op), selection_of(op, q),
                                                {d_o, statistics, window_dq, dq.buffer(), dk.buffer(), dv.buffer()});
  for (const Wide& gradient : {dq, dk, dv}) gradient.finish();

  // A softmax over one key is constant. The kernels leave the rounding of dP - delta there, and not quite zero.
  if (keys == 1 && op.kc.wants_grad()) backend(Device::cuda).fill(op.kc.grad, 0);
  if (op.window == 1 && op.kw.wants_grad()) backend(Device::cuda).fill(op.kw.grad, 0);
}

}  // namespace pb::cuda
