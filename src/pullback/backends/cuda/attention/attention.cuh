// What the attention kernels share. Each block keeps a tile of rows, queries or keys, and walks over the columns that
// they see. Scores are scaled into base 2, where an exponential is one instruction.
//
//   P = exp(scale Q K^T + bias - lse)    O = (M * P) V    delta = rowsum(dO * O)    dS = P * (M * dO V^T - delta)
//   dQ = scale dS K    dK = scale dS^T Q    dV = (M * P)^T dO
//
// M holds dropout's factors. A sink only raises lse.
#pragma once

#include <pullback/backends/attention_mask.h>
#include <pullback/backends/attention_scores.h>

#include <numbers>
#include <pullback/backends/cuda/kit/online_softmax.cuh>
#include <pullback/backends/cuda/kit/ptx.cuh>
#include <pullback/backends/cuda/launch.cuh>

namespace pb::cuda {

/// What backward knows of each query, as fp32 [B Hq, padded_length]. The padding holds an empty row's values, +inf and
/// 0, so that tiles of queries can read past the last one, wherever they start.
struct RowStatistics {
  static constexpr int padding = 128;
  float *lse2 = nullptr, *delta = nullptr;  ///< lse2 is lse in base 2.
  Index padded_length = 0;

  static Index length_for(Index queries) { return round_up(queries, padding) + padding; }
};

/// A `ScoreBias` over the scale, written out for one orientation of the scores, so that products can start from it.
/// Axes along which it does not vary are left out.
struct BiasPlane {
  static constexpr int padding = 128;  ///< Columns that can be read after the last.
  const float* data = nullptr;
  Index batch_stride = 0, head_stride = 0;
  int row_stride = 0, last_row = 0;
  bool has_columns = false;

  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ const float* row(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + Index{std::min(row, last_row)} * row_stride;
  }
  __device__ float at(int batch, int head, int r, int c) const {
    return data ? row(batch, head, r)[has_columns ? c : 0] : 0;
  }
};

template <class T>
struct AttentionArguments {
  Heads<const T> q, k, v;
  Heads<T> o;
  float* lse;
  int batches, heads, kv_heads, group, qk_size, v_size;
  float scale, scale2;  ///< scale2 = scale log2(e)
  AttentionMask by_query, by_key;
  BiasPlane bias_by_query, bias_by_key;
  ScoreDropout dropout;
  const float* sinks;
  Heads<const T> gate;  ///< Only for the fused forward kernels: see output_gate.cuh.

  // Backward only.
  Heads<const T> d_o;
  Heads<T> dq, dk, dv;
  RowStatistics statistics;

  /// For the forward.
  static AttentionArguments of(const Tensor& q, const Tensor& k, const Tensor& v, const Buffer& o, const Buffer& lse,
                               double scale, const AttentionMask& mask) {
    const auto size = [](const Tensor& tensor, int axis) { return static_cast<int>(tensor.size(axis)); };
    return {.q = heads_of<const T>(q),
            .k = heads_of<const T>(k),
            .v = heads_of<const T>(v),
            .o = heads_of<T>(o),
            .lse = lse.data<float>(),
            .batches = size(q, 0),
            .heads = size(q, 2),
            .kv_heads = size(k, 2),
            .group = size(q, 2) / size(k, 2),
            .qk_size = size(q, 3),
            .v_size = size(v, 3),
            .scale = static_cast<float>(scale),
            .scale2 = static_cast<float>(scale * std::numbers::log2e),
            .by_query = mask,
            .by_key = mask.transposed()};
  }

  __device__ Index flat_head(int batch, int head) const { return Index{batch} * heads + head; }
  __device__ float* lse_of(int batch, int head) const { return lse + flat_head(batch, head) * by_query.rows; }
  /// A row's lse, and the factor for its output.
  template <int Lanes>
  __device__ auto finish(const OnlineSoftmax<Lanes>& softmax, int head) const {
    auto result = sinks ? softmax.finish(sinks[head] * std::numbers::log2e_v<float>) : softmax.finish();
    result.normalizer *= dropout.scale();
    return result;
  }
  __device__ RowStatistics statistics_of(int batch, int head) const {
    const Index offset = flat_head(batch, head) * statistics.padded_length;
    return {statistics.lse2 + offset, statistics.delta + offset};
  }
};

/// Any strides, and every size.
template <class T>
void attention_general(Stream stream, const AttentionArguments<T>& a);
template <class T>
void attention_general_vjp(Stream stream, const AttentionArguments<T>& a);
/// dS, summed over the batch and the heads where `to`, fp32 [B or 1, Hq or 1, Tq, Tk], has only one.
template <class T>
void attention_bias_gradient(Stream stream, const AttentionArguments<T>& a, const Buffer& to);

/// What Hopper's copy engine reads.
struct AttentionTensors {
  Tensor q, k, v, d_o{};
  /// For `sm90`, where keys have more than `key_front` channels: the rest, which may lie apart.
  struct KeyTail {
    Tensor k;   ///< With a head for each of the front's, or one for all.
    Buffer dk;  ///< With a head for each; undefined unless it is wanted.
  } tail{};
};

/// The fused kernels exist for a few sizes of heads up to this, and fill smaller heads up with zeros as they load them.
inline constexpr int widest_fused_head = 256;

/// For bf16 heads up to the widest, where every tensor `has_aligned_heads`, and dk and dv are dense.
void attention_sm80(Stream stream, const AttentionArguments<BFloat16>& a);
void attention_sm80_vjp(Stream stream, const AttentionArguments<BFloat16>& a);

/// For bf16 heads of any width, with queries and keys.
void attention_by_gemm(Stream stream, const AttentionArguments<BFloat16>& a, const ops::Attention& op);
void attention_by_gemm_vjp(Stream stream, const AttentionArguments<BFloat16>& a, const ops::Attention& op);

namespace sm90 {

/// Keys in tiles of 192 channels, and their gradients, come in two pieces. Of k and dk the kernels touch only the
/// front.
inline constexpr int key_front = 128, key_tail = 64;

/// The channels in the tiles of q and k. Those of v have as many, but 128 beside 192.
inline int qk_tile_for(Index qk_size, Index v_size) {
  const Index wider = std::max(qk_size, v_size);
  return wider <= 64 ? 64 : wider <= 128 ? 128 : qk_size <= 192 && v_size <= 128 ? 192 : 256;
}

/// For the calls that `attention_sm80` takes, if there are queries and keys, and every tensor `is_mappable`.
void attention(Stream stream, const AttentionArguments<BFloat16>& a, const AttentionTensors& tensors);
/// If `repeatable`, dq has a kernel of its own, and needs neither atomics nor fp32 sums.
void attention_vjp(Stream stream, const AttentionArguments<BFloat16>& a, const AttentionTensors& tensors,
                   bool repeatable, const Buffer& workspace);
/// The fp32 elements of that workspace, a multiple of 4. The caller clears them.
Index attention_workspace(const AttentionArguments<BFloat16>& a, bool repeatable);

}  // namespace sm90

/// Among how many jobs of `rows` keys a group of query heads is split, where `slots` jobs run at once. A job that takes
/// a whole group is the cheapest, but causal jobs are so unequal that each slot needs about two.
inline int parts_of_a_group(const AttentionArguments<BFloat16>& a, int rows, Index slots) {
  const Index whole_jobs = Index{a.batches} * a.kv_heads * ceil_div(a.by_key.rows, rows);
  int parts = 1;
  for (int divisor = 2; divisor <= a.group && 10 * whole_jobs * parts < 19 * slots; ++divisor) {
    if (a.group % divisor == 0 && whole_jobs * divisor <= 8 * slots) parts = divisor;
  }
  return parts;
}

/// The order in which blocks take tiles of rows. Under a causal mask the tiles differ in work, so the longest go first;
/// but only within sets of heads whose columns fit the L2 cache together, since each tile of a head reads them again.
class TileOrder {
 public:
  struct Job {
    int batch, head, first;
  };

  template <class T>
  static TileOrder of_queries(const AttentionArguments<T>& a, int tile_rows) {
    const Index bytes = Index{a.by_query.cols} * (a.qk_size + a.v_size) * Index{sizeof(T)} / std::max(a.group, 1);
    return {a.batches, a.heads, a.by_query.rows, tile_rows, bytes, true};
  }
  /// With `parts`, each head of keys counts as so many heads.
  template <class T>
  static TileOrder of_keys(const AttentionArguments<T>& a, int tile_rows, int parts = 1) {
    const Index bytes = Index{a.by_key.cols} * (a.qk_size + a.v_size) * Index{sizeof(T)};
    return {a.batches, a.kv_heads * parts, a.by_key.rows, tile_rows, bytes, false};
  }

  PB_HOST_DEVICE Index jobs() const { return all_heads_ * tiles_; }

  __device__ Job job(int index) const {
    const int set = index / (set_size_ * tiles_), within = index % (set_size_ * tiles_);
    const int size = std::min(set_size_, static_cast<int>(all_heads_) - set * set_size_);
    const int head = set * set_size_ + within % size, rank = within / size;
    return {head / heads_, head % heads_, (last_is_longest_ ? tiles_ - 1 - rank : rank) * tile_rows_};
  }

 private:
  TileOrder(int batches, int heads, int rows, int tile_rows, Index head_bytes, bool last_is_longest)
      : all_heads_(Index{batches} * heads),
        heads_(heads),
        tiles_(static_cast<int>(ceil_div(rows, tile_rows))),
        tile_rows_(tile_rows),
        last_is_longest_(last_is_longest) {
    const Index fitting = std::max<Index>(backend(Device::cuda).info().cache / 2 / std::max<Index>(head_bytes, 1), 1);
    set_size_ = static_cast<int>(ceil_div(all_heads_, std::max<Index>(ceil_div(all_heads_, fitting), 1)));
  }

  Index all_heads_;
  int heads_, tiles_, tile_rows_, set_size_ = 1;
  bool last_is_longest_;
};

}  // namespace pb::cuda
