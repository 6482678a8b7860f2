// Attention as batched GEMMs, for bf16 heads too wide for a fused kernel's registers. The wider the head, the less it
// costs to pass the scores through memory. They exist for one block of queries at a time, against the keys that it
// sees.
//
// The query heads of a group are rows of one matrix, so the GEMMs also sum dK and dV over the group.
#include <pullback/backends/cuda/gemm.h>
#include <pullback/backends/cuda/kit/offsets.h>

#include <pullback/backends/cuda/attention/attention.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {
namespace {

using Arguments = AttentionArguments<BFloat16>;
using Quad = Pack<float, 4>;

/// The scores of a block: [B Hkv, queries x group, keys], with rows of `stride`.
struct Block {
  TokenRange queries, keys;
  Index stride;
};

/// A warp's row of a block.
struct Row {
  int batch, head, query;
  Index offset;
  TokenRange seen;

  __device__ Row(const Arguments& a, const Block& block) {
    const Index row = thread_index() / 32, token = row / a.group, matrix = token / block.queries.size();
    batch = static_cast<int>(matrix / a.kv_heads);
    head = static_cast<int>(matrix % a.kv_heads * a.group + row % a.group);
    query = block.queries.begin + static_cast<int>(token % block.queries.size());
    offset = row * block.stride - block.keys.begin;
    seen = a.by_query.seen_by(query);
  }

  /// Of four keys from `key`: -inf if hidden, and otherwise with the bias.
  __device__ __forceinline__ void load(float (&to)[4], const Arguments& a, const float* scores, int key) const {
    const Quad raw = Quad::load(scores + offset + key);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      to[i] = seen.contains(key + i) ? raw[i] + a.bias_by_query.at(batch, head, query, key + i) : -INFINITY;
  }
  __device__ float factor(const Arguments& a, int key) const {
    return a.dropout.factor(a.flat_head(batch, head), query, key);
  }
  __device__ __forceinline__ void store(BFloat16* to, int key, const float (&x)[4]) const {
    *reinterpret_cast<uint2*>(to + offset + key) = {pack_bf16(x[0], x[1]), pack_bf16(x[2], x[3])};
  }
};

/// Writes lse and M * P.
__global__ void weigh_scores(const __grid_constant__ Arguments a, Block block, const float* scores, BFloat16* weights) {
  const Row row(a, block);
  if (row.batch >= a.batches) return;
  const int lane = static_cast<int>(threadIdx.x % 32);
  OnlineSoftmax<32> softmax;
  for (int first = block.keys.begin; first < block.keys.end; first += 128) {
    float p[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    if (first + 4 * lane < block.keys.end) row.load(p, a, scores, first + 4 * lane);
    softmax.rescale(p, a.scale2);
    softmax.weigh(p, a.scale2);
  }
  const float lse = a.finish(softmax, row.head).lse;
  if (lane == 0) a.lse_of(row.batch, row.head)[row.query] = lse;
  for (int key = block.keys.begin + 4 * lane; key < block.keys.end; key += 128) {
    float p[4];
    row.load(p, a, scores, key);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      p[i] = softmax_weight(p[i], a.scale2, lse * std::numbers::log2e_v<float>) * row.factor(a, key + i);
    row.store(weights, key, p);
  }
}

/// Writes M * P and dS.
__global__ void differentiate_scores(const __grid_constant__ Arguments a, Block block, const float* scores,
                                     const float* dp, BFloat16* weights, BFloat16* ds) {
  const Row row(a, block);
  if (row.batch >= a.batches) return;
  const RowStatistics statistics = a.statistics_of(row.batch, row.head);
  const float lse2 = statistics.lse2[row.query], delta = statistics.delta[row.query];
  for (int key = block.keys.begin + 4 * static_cast<int>(threadIdx.x % 32); key < block.keys.end; key += 128) {
    float p[4], slopes[4];
    row.load(p, a, scores, key);
    const Quad cotangents = Quad::load(dp + row.offset + key);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float weight = softmax_weight(p[i], a.scale2, lse2), factor = row.factor(a, key + i);
      p[i] = weight * factor;
      slopes[i] = weight * (cotangents[i] * factor - delta);
    }
    row.store(weights, key, p);
    row.store(ds, key, slopes);
  }
}

/// One call's tensors as batches of matrices, and its blocks.
class Matrices {
 public:
  Matrices(Stream stream, const Arguments& a, const ops::Attention& op) : stream_(stream), a_(a), op_(op) {}

  /// [B, T, H, D] as [B Hkv, T H / Hkv, D], with zeros for padding.
  Tensor of(Tensor heads) const {
    if (op_.cu_seqlens.defined()) clear_padding(stream_, op_.cu_seqlens, heads = heads.copy());
    return grouped(heads).copy().reshaped(shape_of(heads));
  }
  Shape shape_of(const Tensor& heads) const {
    return {Index{a_.batches} * a_.kv_heads, heads.size(1) * (heads.size(2) / a_.kv_heads), heads.size(3)};
  }
  /// The reverse of `of`.
  void write(const Buffer& heads, const Tensor& matrices) const {
    if (heads.defined()) assign(grouped(heads), matrices.reshaped(grouped(heads).shape()));
  }

  /// Calls `f(block, grid)`. Blocks are short, so that a causal call skips most of what is hidden.
  template <class F>
  void for_each_block(const F& f) const {
    AttentionMask band = a_.by_query;
    band.sequences = nullptr;
    const Index most_scores = Index{1} << 26, heads = Index{a_.batches} * a_.heads;
    const int size = static_cast<int>(std::clamp<Index>(most_scores / (heads * band.cols) / 64 * 64, 64, 512));
    for (int first = 0; first < band.rows; first += size) {
      const TokenRange queries{first, std::min(first + size, band.rows)},
          seen = band.seen_by_any(first, size).aligned(8);
      const TokenRange keys = seen.size() > 0 ? seen : TokenRange{0, 1};
      f(Block{queries, keys, round_up(keys.size(), 8)}, per_item(32 * heads * queries.size()));
    }
  }

  Tensor queries(const Tensor& matrices, const Block& block) const {
    return matrices.narrowed(1, Index{block.queries.begin} * a_.group, Index{block.queries.size()} * a_.group);
  }
  static Tensor keys(const Tensor& matrices, const Block& block) {
    return matrices.narrowed(1, block.keys.begin, block.keys.size());
  }
  Buffer scores(const Block& block, DType dtype) const {
    const Shape shape{Index{a_.batches} * a_.kv_heads, Index{block.queries.size()} * a_.group, block.stride};
    return empty(shape, {dtype, Device::cuda}).narrowed(2, 0, block.keys.size());
  }
  /// The block's rows of `left` times its rows of `right`, in fp32.
  Buffer dots(const Tensor& left, const Tensor& right, const Block& block) const {
    const Buffer result = scores(block, DType::fp32);
    gemm(stream_, result, queries(left, block), keys(right, block).transposed());
    return result;
  }

 private:
  Tensor grouped(const Tensor& x) const {
    return x.reshaped({x.size(0), x.size(1), a_.kv_heads, x.size(2) / a_.kv_heads, x.size(3)}).transposed(1, 2);
  }

  Stream stream_;
  const Arguments& a_;
  const ops::Attention& op_;
};

}  // namespace

void attention_by_gemm(Stream stream, const Arguments& a, const ops::Attention& op) {
  const Matrices m(stream, a, op);
  const Tensor q = m.of(op.q), k = m.of(op.k), v = m.of(op.v);
  const Buffer o = empty(m.shape_of(op.o), q.options());
  m.for_each_block([&](const Block& block, Grid grid) {
    const Buffer scores = m.dots(q, k, block), weights = m.scores(block, DType::bf16);
    launch(weigh_scores, grid, stream, a, block, scores.data<float>(), weights.data<BFloat16>());
    gemm(stream, m.queries(o, block), weights, m.keys(v, block));
  });
  m.write(op.o, o);
}

void attention_by_gemm_vjp(Stream stream, const Arguments& a, const ops::Attention& op) {
  const Matrices m(stream, a, op);
  const Tensor q = m.of(op.q), k = m.of(op.k), v = m.of(op.v), d_o = m.of(op.o.grad);
  const Buffer dq = empty(q.shape(), q.options());
  const Buffer dk = zeros(k.shape(), k.options(DType::fp32)), dv = zeros(v.shape(), dk.options());
  m.for_each_block([&](const Block& block, Grid grid) {
    const Buffer scores = m.dots(q, k, block), dp = m.dots(d_o, v, block);
    const Buffer weights = m.scores(block, DType::bf16), ds = m.scores(block, DType::bf16);
    launch(differentiate_scores, grid, stream, a, block, scores.data<float>(), dp.data<float>(),
           weights.data<BFloat16>(), ds.data<BFloat16>());
    if (a.dq.data) gemm(stream, m.queries(dq, block), ds, m.keys(k, block), {.scale = a.scale});
    if (a.dk.data)
      gemm(stream, m.keys(dk, block), ds.transposed(), m.queries(q, block), {.accumulate = true, .scale = a.scale});
    if (a.dv.data) gemm(stream, m.keys(dv, block), weights.transposed(), m.queries(d_o, block), {.accumulate = true});
  });
  m.write(op.q.grad, dq);
  m.write(op.k.grad, dk);
  m.write(op.v.grad, dv);
}

}  // namespace pb::cuda
