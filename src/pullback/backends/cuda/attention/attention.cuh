// What the attention kernels share. Each block keeps a tile of rows, queries or keys, and walks over the columns that
// they see. Scores are scaled into base 2, where an exponential is one instruction.
//
//   P = exp(scale Q K^T - lse)    O = P V    delta = rowsum(dO * O)    dS = P * (dO V^T - delta)
//   dQ = scale dS K    dK = scale dS^T Q    dV = P^T dO
#pragma once

#include <pullback/backends/attention_mask.h>
#include <pullback/backends/heads.h>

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

template <class T>
struct AttentionArguments {
  Heads<const T> q, k, v;
  Heads<T> o;
  float* lse;
  int batches, heads, kv_heads, group, qk_size, v_size;
  float scale, scale2;  ///< scale2 = scale log2(e)
  AttentionMask by_query, by_key;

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

  __device__ float* lse_of(int batch, int head) const { return lse + (Index{batch} * heads + head) * by_query.rows; }
  __device__ RowStatistics statistics_of(int batch, int head) const {
    const Index offset = (Index{batch} * heads + head) * statistics.padded_length;
    return {statistics.lse2 + offset, statistics.delta + offset};
  }
};

/// Any strides, and every size.
template <class T>
void attention_general(Stream stream, const AttentionArguments<T>& a);
template <class T>
void attention_general_vjp(Stream stream, const AttentionArguments<T>& a);

/// The tensor-core kernels exist for four sizes of heads, and fill smaller heads up with zeros as they load them.
struct HeadTiles {
  int qk, v;

  static HeadTiles fitting(Index qk_size, Index v_size) {
    for (const HeadTiles tiles : {HeadTiles{64, 64}, {128, 128}, {192, 128}}) {
      if (qk_size <= tiles.qk && v_size <= tiles.v) return tiles;
    }
    return {256, 256};
  }
};

/// For bf16, where every tensor `has_aligned_heads`.
void attention_sm80(Stream stream, const AttentionArguments<BFloat16>& a);
void attention_sm80_vjp(Stream stream, const AttentionArguments<BFloat16>& a);

namespace sm90 {

/// Keys of more than 128 channels, and their gradients, come in two pieces that may lie apart. Of k and dk the kernels
/// touch only the front.
inline constexpr int key_front = 128, key_tail = 64;

struct KeyTail {
  Tensor k;   ///< With a head for each of the front's, or one for all.
  Buffer dk;  ///< With a head for each; undefined unless it is wanted.
};

/// What the copy engine reads.
struct AttentionTensors {
  Tensor q, k, v, d_o{};
  KeyTail tail{};
};

/// For the same calls, if their `HeadTiles` are below 256, there are queries and keys, and every tensor `is_mappable`.
void attention(Stream stream, const AttentionArguments<BFloat16>& a, const AttentionTensors& tensors);
/// If `repeatable`, dq has a kernel of its own, and needs neither atomics nor fp32 sums.
void attention_vjp(Stream stream, const AttentionArguments<BFloat16>& a, const AttentionTensors& tensors,
                   bool repeatable, const Buffer& workspace);
/// The fp32 elements of that workspace, a multiple of 4. The caller clears them.
Index attention_workspace(const AttentionArguments<BFloat16>& a, bool repeatable);

}  // namespace sm90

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
