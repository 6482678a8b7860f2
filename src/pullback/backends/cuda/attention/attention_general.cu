// Attention for any dtype, head size and strides, in IEEE fp32 products.
//
// Scores come in tiles of 64 x 64, of which each of 16 x 16 threads holds 4 x 4. Operands pass through shared memory in
// panels of 64 channels, so the head size is a run-time value. A block writes up to 128 channels of its 64 rows: wider
// heads take more blocks, and each gradient takes a launch of its own, which keeps the sums to 32 registers a thread.
#include <pullback/backends/cuda/attention/attention.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {
namespace {

constexpr int tile = 64, side = 16, each = tile / side, threads = side * side;
constexpr int output_panels = 2, output_channels = output_panels * tile;
static_assert(RowStatistics::padding % tile == 0);

using Quad = Pack<float, 4>;
/// A thread's share of a tile.
using Patch = float[each][each];

/// Where this thread's patch lies. Element [r][c] is in `row(r)`, and in `col(c)` of the scores or `channel(c)` of a
/// panel: either way, a row's threads read different banks.
struct Place {
  unsigned thread = ptx::thread_in_block();

  __device__ int row(int r) const { return static_cast<int>(thread / side) * each + r; }
  __device__ int col(int c) const { return static_cast<int>(thread % side) + side * c; }
  __device__ int channel(int c) const { return static_cast<int>(thread % side) * each + c; }
};

struct Panels {
  using Panel = float[tile][tile + 4];  // the padding moves each row on by one 16-byte access
  alignas(16) Panel left, right;
};

/// The corner of a head's tokens x channels matrix from some token and channel on.
template <class T>
struct Corner {
  T* data;
  Index token_stride, channel_stride;
  int tokens, channels;

  __device__ Corner(const Heads<T>& tensor, int batch, int head, int tokens, int channels)
      : data(tensor.at(batch, 0, head)),
        token_stride(tensor.token_stride),
        channel_stride(tensor.channel_stride),
        tokens(tokens),
        channels(channels) {}

  __device__ Corner from(int token, int channel = 0) const {
    Corner moved = *this;
    moved.data = &at(token, channel);
    moved.tokens -= token;
    moved.channels -= channel;
    return moved;
  }
  __device__ bool has(int token, int channel) const { return token < tokens && channel < channels; }
  __device__ T& at(int token, int channel) const { return data[token * token_stride + channel * channel_stride]; }
};

template <class T>
__device__ void load(Panels::Panel& to, const Corner<const T>& from) {
  const unsigned thread = ptx::thread_in_block();
  const int token = static_cast<int>(thread / tile), channel = static_cast<int>(thread % tile);
  const int tokens = channel < from.channels ? from.tokens - token : 0;
  const T* source = &from.at(token, channel);
#pragma unroll 8
  for (int i = 0; i < tile; i += threads / tile, source += threads / tile * from.token_stride) {
    to[token + i][channel] = i < tokens ? convert<float>(*source) : 0;
  }
}

/// sum += a b^T, for the first 64 tokens of each.
template <class T>
__device__ __forceinline__ void add_dots(Patch& sum, const Corner<const T>& a, const Corner<const T>& b,
                                         Panels& shared) {
  const Place own;
#pragma unroll 1
  for (int channel = 0; channel < a.channels; channel += tile) {
    __syncthreads();
    load(shared.left, a.from(0, channel));
    load(shared.right, b.from(0, channel));
    __syncthreads();
#pragma unroll 1
    for (int k = 0; k < std::min(a.channels - channel, int{tile}); k += 4) {
#pragma unroll
      for (int r = 0; r < each; ++r) {
#pragma unroll
        for (int c = 0; c < each; ++c) {
          const Quad x = Quad::load(&shared.left[own.row(r)][k]), y = Quad::load(&shared.right[own.col(c)][k]);
#pragma unroll
          for (int i = 0; i < 4; ++i) sum[r][c] = fmaf(x[i], y[i], sum[r][c]);
        }
      }
    }
  }
}

/// sum += weights b, for the first 64 tokens and 128 channels of b.
template <class T>
__device__ __forceinline__ void add_product(Patch (&sum)[output_panels], const Patch& weights, const Corner<const T>& b,
                                            Panels& shared) {
  const Place own;
#pragma unroll
  for (int panel = 0; panel < output_panels; ++panel) {
    if (panel * tile >= b.channels) break;
    __syncthreads();
    if (panel == 0) {
#pragma unroll
      for (int i = 0; i < each * each; ++i)
        shared.left[own.row(i / each)][own.col(i % each)] = weights[i / each][i % each];
    }
    load(shared.right, b.from(0, panel * tile));
    __syncthreads();
#pragma unroll 1
    for (int k = 0; k < tile; k += 4) {
#pragma unroll
      for (int r = 0; r < each; ++r) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const Quad x = Quad::load(&shared.left[own.row(r)][k]), y = Quad::load(&shared.right[k + i][own.channel(0)]);
#pragma unroll
          for (int c = 0; c < each; ++c) sum[panel][r][c] = fmaf(x[i], y[c], sum[panel][r][c]);
        }
      }
    }
  }
}

/// Calls `f(element, row, column)` for the thread's share of the tile at (`row`, `col`).
template <class F>
__device__ __forceinline__ void for_each(Patch& patch, int row, int col, F f) {
  const Place own;
#pragma unroll
  for (int i = 0; i < each * each; ++i) f(patch[i / each][i % each], row + own.row(i / each), col + own.col(i % each));
}

__device__ __forceinline__ void add_bias(Patch& scores, const BiasPlane& bias, int batch, int head, int row, int col) {
  if (bias) for_each(scores, row, col, [&](float& x, int r, int c) { x += bias.at(batch, head, r, c); });
}

/// Zeros what dropout drops. Rows are queries if `ByQuery`.
template <bool ByQuery>
__device__ __forceinline__ void drop(Patch& patch, const ScoreDropout& dropout, Index head, int row, int col) {
  if (!dropout) return;
  const Place own;
  unsigned kept = 0;
#pragma unroll 1
  for (int i = 0; i < each * each; ++i) {
    const int r = row + own.row(i / each), c = col + own.col(i % each);
    kept |= unsigned{dropout.factor(head, ByQuery ? r : c, ByQuery ? c : r) != 0} << i;
  }
#pragma unroll
  for (int i = 0; i < each * each; ++i) patch[i / each][i % each] *= kept >> i & 1;
}

/// Sets to -inf the scores that `mask` hides, in the tile at (`row`, `col`).
__device__ __forceinline__ void hide(Patch& scores, const AttentionMask& mask, int row, int col) {
  const Place own;
#pragma unroll
  for (int r = 0; r < each; ++r) {
    const TokenRange seen = mask.seen_by(row + own.row(r));
#pragma unroll
    for (int c = 0; c < each; ++c) scores[r][c] = seen.contains(col + own.col(c)) ? scores[r][c] : -INFINITY;
  }
}

template <class T>
__device__ __forceinline__ void store_row(const Corner<T>& to, const Patch (&sum)[output_panels], int r, float factor) {
  const Place own;
#pragma unroll
  for (int i = 0; i < output_panels * each; ++i) {
    const int channel = i / each * tile + own.channel(i % each);
    if (to.has(own.row(r), channel)) to.at(own.row(r), channel) = convert<T>(sum[i / each][r][i % each] * factor);
  }
}

/// A block's job, and the first of its channels in a result that has `channels`.
struct Share : TileOrder::Job {
  int channel;

  __device__ Share(const TileOrder& order, int channels) {
    const auto blocks = static_cast<unsigned>(ceil_div(channels, output_channels));
    static_cast<TileOrder::Job&>(*this) = order.job(static_cast<int>(blockIdx.x / blocks));
    channel = static_cast<int>(blockIdx.x % blocks) * output_channels;
  }
  static Grid grid(const TileOrder& order, int channels) {
    return {order.jobs() * ceil_div(channels, output_channels), threads, sizeof(Panels)};
  }
};

template <class T>
__global__ void __launch_bounds__(threads, 2)
    attend(const __grid_constant__ AttentionArguments<T> a, const TileOrder order) {
  Panels& shared = ptx::shared_memory<Panels>();
  const Share job(order, a.v_size);
  const int queries = a.by_query.rows, keys = a.by_query.real_cols(), kv_head = job.head / a.group;
  const Corner q(a.q, job.batch, job.head, queries, a.qk_size), k(a.k, job.batch, kv_head, keys, a.qk_size),
      v(a.v, job.batch, kv_head, keys, a.v_size);

  Patch o[output_panels] = {};
  OnlineSoftmax<side> softmax[each];
  const TokenRange walk = a.by_query.seen_by_any(job.first, tile).aligned(tile);
  for (int key = walk.begin; key < walk.end; key += tile) {
    Patch p = {};
    add_dots(p, q.from(job.first), k.from(key), shared);
    add_bias(p, a.bias_by_query, job.batch, job.head, job.first, key);
    hide(p, a.by_query, job.first, key);
#pragma unroll
    for (int r = 0; r < each; ++r) {
      const float factor = softmax[r].rescale(p[r], a.scale2);
      softmax[r].weigh(p[r], a.scale2);
#pragma unroll
      for (int i = 0; i < output_panels * each; ++i) o[i / each][r][i % each] *= factor;
    }
    drop<true>(p, a.dropout, a.flat_head(job.batch, job.head), job.first, key);
    add_product(o, p, v.from(key, job.channel), shared);
  }

  const Place own;
#pragma unroll
  for (int r = 0; r < each; ++r) {
    const auto [normalizer, lse] = a.finish(softmax[r], job.head);
    const int query = job.first + own.row(r);
    if (job.channel == 0 && own.col(0) == 0 && query < queries) a.lse_of(job.batch, job.head)[query] = lse;
    store_row(Corner(a.o, job.batch, job.head, queries, a.v_size).from(job.first, job.channel), o, r, normalizer);
  }
}

enum class Input : std::uint8_t { q, k, v };

/// A tile of dS, or for v of P without the weights that are dropped. Rows are queries for q, and keys for the others.
template <Input Of, class T>
__device__ __forceinline__ void weigh(Patch& weights, const AttentionArguments<T>& a, int batch, int head, int row,
                                      int col, Panels& shared) {
  constexpr bool by_query = Of == Input::q;
  const int queries = a.by_query.real_rows(), keys = a.by_query.real_cols();
  const int query = by_query ? row : col, key = by_query ? col : row;
  const auto q = Corner(a.q, batch, head, queries, a.qk_size).from(query);
  const auto k = Corner(a.k, batch, head / a.group, keys, a.qk_size).from(key);
  add_dots(weights, by_query ? q : k, by_query ? k : q, shared);
  add_bias(weights, by_query ? a.bias_by_query : a.bias_by_key, batch, head, row, col);
  hide(weights, by_query ? a.by_query : a.by_key, row, col);
  Patch dp = {};
  if constexpr (Of != Input::v) {
    const auto d_o = Corner(a.d_o, batch, head, queries, a.v_size).from(query);
    const auto v = Corner(a.v, batch, head / a.group, keys, a.v_size).from(key);
    add_dots(dp, by_query ? d_o : v, by_query ? v : d_o, shared);
    drop<by_query>(dp, a.dropout, a.flat_head(batch, head), row, col);
  }
  const RowStatistics statistics = a.statistics_of(batch, head);
  const Place own;
#pragma unroll
  for (int i = 0; i < each * each; ++i) {
    const int r = i / each, c = i % each, at = query + (by_query ? own.row(r) : own.col(c));
    weights[r][c] = softmax_weight(weights[r][c], a.scale2, statistics.lse2[at]);
    if constexpr (Of != Input::v) weights[r][c] *= dp[r][c] * a.dropout.scale() - statistics.delta[at];
  }
  if constexpr (Of == Input::v) drop<false>(weights, a.dropout, a.flat_head(batch, head), row, col);
}

/// dQ = scale dS K, dK = scale dS^T Q or dV = (M * P)^T dO.
template <class T, Input Of>
__global__ void __launch_bounds__(threads, 2)
    gradient(const __grid_constant__ AttentionArguments<T> a, const TileOrder order) {
  constexpr bool by_query = Of == Input::q;
  Panels& shared = ptx::shared_memory<Panels>();
  const AttentionMask& mask = by_query ? a.by_query : a.by_key;
  const int channels = Of == Input::v ? a.v_size : a.qk_size;
  const Share job(order, channels);
  const int heads = by_query ? 1 : a.group;

  Patch sum[output_panels] = {};
  const TokenRange walk = mask.seen_by_any(job.first, tile).aligned(tile);
  for (int head = job.head * heads; head < (job.head + 1) * heads; ++head) {
#pragma unroll 1
    for (int col = walk.begin; col < walk.end; col += tile) {
      Patch weights = {};
      weigh<Of>(weights, a, job.batch, head, job.first, col, shared);
      const Corner right(by_query         ? a.k
                         : Of == Input::k ? a.q
                                          : a.d_o,
                         job.batch, by_query ? head / a.group : head, mask.real_cols(), channels);
      add_product(sum, weights, right.from(col, job.channel), shared);
    }
  }

  const Corner result(by_query ? a.dq : Of == Input::k ? a.dk : a.dv, job.batch, job.head, mask.rows, channels);
#pragma unroll
  for (int r = 0; r < each; ++r)
    store_row(result.from(job.first, job.channel), sum, r, Of == Input::v ? a.dropout.scale() : a.scale);
}

/// A block sums one tile of `to`, which is [batches, heads, Tq, Tk].
template <class T>
__global__ void __launch_bounds__(threads, 2)
    bias_gradient(const __grid_constant__ AttentionArguments<T> a, float* to, int batches, int heads) {
  const int queries = a.by_query.rows, keys = a.by_query.cols;
  const unsigned across = (keys + tile - 1) / tile, down = (queries + tile - 1) / tile;
  const int key = blockIdx.x % across * tile, query = blockIdx.x / across % down * tile,
            plane = blockIdx.x / across / down;
  const bool is_seen = (a.by_query.seen_by_any(query, tile) & TokenRange{key, key + tile}).size() > 0;
  Patch sum = {};
  for (int batch = plane / heads; is_seen && batch < a.batches; batch += batches) {
    for (int head = plane % heads; head < a.heads; head += heads) {
      Patch ds = {};
      weigh<Input::q>(ds, a, batch, head, query, key, ptx::shared_memory<Panels>());
#pragma unroll
      for (int i = 0; i < each * each; ++i) sum[i / each][i % each] += ds[i / each][i % each];
    }
  }
  for_each(sum, query, key, [&](float x, int r, int c) {
    if (r < queries && c < keys) to[(Index{plane} * queries + r) * keys + c] = x;
  });
}

}  // namespace

template <class T>
void attention_general(Stream stream, const AttentionArguments<T>& a) {
  const auto order = TileOrder::of_queries(a, tile);
  launch(attend<T>, Share::grid(order, a.v_size), stream, a, order);
}

template <class T>
void attention_general_vjp(Stream stream, const AttentionArguments<T>& a) {
  const auto queries = TileOrder::of_queries(a, tile), keys = TileOrder::of_keys(a, tile);
  if (a.dq.data) launch(gradient<T, Input::q>, Share::grid(queries, a.qk_size), stream, a, queries);
  if (a.dk.data) launch(gradient<T, Input::k>, Share::grid(keys, a.qk_size), stream, a, keys);
  if (a.dv.data) launch(gradient<T, Input::v>, Share::grid(keys, a.v_size), stream, a, keys);
}

template <class T>
void attention_bias_gradient(Stream stream, const AttentionArguments<T>& a, const Buffer& to) {
  const Index blocks = to.size(0) * to.size(1) * ceil_div(to.size(2), tile) * ceil_div(to.size(3), tile);
  launch(bias_gradient<T>, {blocks, threads, sizeof(Panels)}, stream, a, to.data<float>(), static_cast<int>(to.size(0)),
         static_cast<int>(to.size(1)));
}

template void attention_bias_gradient(Stream, const AttentionArguments<float>&, const Buffer&);
template void attention_bias_gradient(Stream, const AttentionArguments<BFloat16>&, const Buffer&);
template void attention_general(Stream, const AttentionArguments<float>&);
template void attention_general(Stream, const AttentionArguments<BFloat16>&);
template void attention_general_vjp(Stream, const AttentionArguments<float>&);
template void attention_general_vjp(Stream, const AttentionArguments<BFloat16>&);

}  // namespace pb::cuda
