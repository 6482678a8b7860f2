// A warp owns one row, a query or a key, and meets the rows that it is paired with one at a time, with its lanes across
// the channels. It writes 32 N channels: a wider head takes several warps, which each find the scores again. So no size
// is a template argument, and there is neither shared memory nor an atomic.
//
// In each branch, with its gate g and dP = dO V^T:
//   O += g P V    delta = rowsum(P * dP)    d logit = g (1 - g) delta    dQ += scale g ((P * dP) K - delta P K)
//   dK = scale (g P * (dP - delta))^T Q    dV = (g P)^T dO
#include <pullback/backends/cuda/nsa/block_means.h>
#include <pullback/backends/cuda/nsa/nsa_general.h>

#include <pullback/backends/cuda/kit/logistic.cuh>
#include <pullback/backends/cuda/kit/online_softmax.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {
namespace {

constexpr int compression = 0, selection = 1, window = 2, branches = 3;
constexpr int threads = 128;

/// What the keys' gradients need of one query in one branch: g P = factor exp(score - shift).
struct Statistics {
  float shift, factor, delta;
};

/// Every tensor is dense.
template <class T>
struct Problem {
  const T *q, *k[branches], *v[branches], *gate_logits;
  const int* block_idx;
  Index batches, tokens, kv_heads, group, slots, window_size, keys[branches];
  NsaBlocks blocks;
  int channels;
  float scale;

  __device__ const int* chosen_by(Index batch, Index token, Index kv_head) const {
    return block_idx + ((batch * tokens + token) * kv_heads + kv_head) * slots;
  }
};

/// A warp's row, and the first of this lane's N channels in it.
template <class T, int N>
struct Warp {
  int channels, channel;
  Index row;

  static Grid grid(Index rows, int channels) { return per_item(rows * ceil_div(channels, 32 * N) * 32, threads); }

  __device__ explicit Warp(int channels) : channels(channels) {
    const Index lanes = ceil_div(channels, 32 * N) * 32;
    row = thread_index() / lanes, channel = static_cast<int>(thread_index() % lanes) * N;
  }

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  /// Of two whole rows. Every lane gets the same bits.
  __device__ float dot(const T* a, const T* b) const {
    float sum = 0;
#pragma unroll 1
    for (int c = lane() * N; c < channels; c += 32 * N) {
      const auto x = Pack<T, N>::load(a + c), y = Pack<T, N>::load(b + c);
#pragma unroll
      for (int i = 0; i < N; ++i) sum = fmaf(convert<float>(x[i]), convert<float>(y[i]), sum);
    }
    return warp_reduce<Sum>(sum);
  }

  /// sum = kept sum + weight x
  __device__ void add(float (&sum)[N], float weight, const T* x, float kept = 1) const {
    if (channel >= channels) return;
    const auto pack = Pack<T, N>::load(x + channel);
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] = fmaf(weight, convert<float>(pack[i]), kept * sum[i]);
  }

  /// `to` is null for a gradient that nobody wants.
  __device__ void store(T* to, const float (&sum)[N]) const {
    if (to && channel < channels) make_pack<T, N>([&](int i) { return sum[i]; }).store(to + row * channels + channel);
  }
};

/// Calls `f(key, value)` for each one that query `row` sees, in ascending order.
template <class T, class F>
__device__ void for_each_key(const Problem<T>& p, Index row, int branch, const F& f) {
  const Index group = row / p.group, head = group % p.kv_heads;
  const Index token = group / p.kv_heads % p.tokens, batch = group / p.kv_heads / p.tokens;
  const TokenRange history = p.blocks.history(static_cast<int>(token));
  const auto visit = [&](Index begin, Index end) {
    Index at = ((batch * p.keys[branch] + begin) * p.kv_heads + head) * p.channels;
#pragma unroll 1
    for (Index key = begin; key < end; ++key, at += p.kv_heads * p.channels) f(p.k[branch] + at, p.v[branch] + at);
  };
  if (branch != selection) {
    const TokenRange recent{static_cast<int>(history.end - p.window_size), history.end};
    const TokenRange seen = branch == compression ? p.blocks.pooled(history) : history & recent;
    return visit(seen.begin, seen.end);
  }
  // Taking the least entry above the last one passes over padding and repeats alike.
  const int* chosen = p.chosen_by(batch, token, head);
  const int begun = p.blocks.begun(history);
  for (int block = -1;;) {
    int next = INT32_MAX;
#pragma unroll 1
    for (Index slot = threadIdx.x % 32; slot < p.slots; slot += 32)
      next = chosen[slot] > block ? min(next, chosen[slot]) : next;
    block = __reduce_min_sync(~0U, next);
    if (block >= begun) return;
    const Index first = history.begin + Index{block} * p.blocks.size;
    visit(first, std::min<Index>(first + p.blocks.size, history.end));
  }
}

/// Calls `f(row)` for each query that sees key `row`, in ascending order.
template <class T, class F>
__device__ void for_each_query(const Problem<T>& p, Index row, int branch, const F& f) {
  const Index head = row % p.kv_heads, batch = row / p.kv_heads / p.keys[branch];
  const int key = static_cast<int>(row / p.kv_heads % p.keys[branch]);
  const TokenRange sequence = p.blocks.sequence(key), later{key, sequence.end};
  const TokenRange readers = branch == compression ? p.blocks.readers(key) : later;
  const int block = p.blocks.within(key - sequence.begin), begin = readers.begin;
  const Index end = branch == window ? std::min<Index>(key + p.window_size, readers.end) : readers.end;
  for (Index first = begin; first < end; first += 32) {
    const Index token = first + threadIdx.x % 32;
    bool sees = token < end && branch != selection;
    if (token < end && branch == selection) {
      const int* chosen = p.chosen_by(batch, token, head);
      for (Index slot = 0; slot < p.slots; ++slot) sees |= chosen[slot] == block;
    }
    for (unsigned lanes = __ballot_sync(~0U, sees); lanes != 0; lanes &= lanes - 1) {
      const Index group = (batch * p.tokens + first + __ffs(lanes) - 1) * p.kv_heads + head;
#pragma unroll 1
      for (Index query = group * p.group; query < (group + 1) * p.group; ++query) f(query);
    }
  }
}

template <class T, int N>
__global__ void __launch_bounds__(threads, 6) attend(const __grid_constant__ Problem<T> p, T* o) {
  const Warp<T, N> warp(p.channels);
  if (warp.row >= p.batches * p.tokens * p.kv_heads * p.group) return;
  float mix[N] = {};
#pragma unroll 1
  for (int b = 0; b < branches; ++b) {
    SerialSoftmax softmax;
    float sum[N] = {};
    for_each_key(p, warp.row, b, [&](const T* key, const T* value) {
      const auto [weight, kept] = softmax.meet(__fmul_rn(p.scale, warp.dot(p.q + warp.row * p.channels, key)));
      warp.add(sum, weight, value, kept);
    });
    const float factor =
        Logistic(convert<float>(p.gate_logits[warp.row * branches + b])).value() * softmax.normalizer();
#pragma unroll
    for (int i = 0; i < N; ++i) mix[i] = fmaf(factor, sum[i], mix[i]);
  }
  warp.store(o, mix);
}

template <class T, int N>
__global__ void __launch_bounds__(threads, 6)
    query_gradients(const __grid_constant__ Problem<T> p, const T* d_o, T* dq, T* d_logits, Statistics* statistics) {
  const Warp<T, N> warp(p.channels);
  if (warp.row >= p.batches * p.tokens * p.kv_heads * p.group) return;
  float sum[N] = {};
#pragma unroll 1
  for (int b = 0; b < branches; ++b) {
    SerialSoftmax softmax;
    float delta = 0, p_k[N] = {}, p_dp_k[N] = {};
    for_each_key(p, warp.row, b, [&](const T* key, const T* value) {
      const float dp = warp.dot(d_o + warp.row * p.channels, value);
      const auto [weight, kept] = softmax.meet(__fmul_rn(p.scale, warp.dot(p.q + warp.row * p.channels, key)));
      delta = fmaf(delta, kept, weight * dp);
      warp.add(p_k, weight, key, kept);
      warp.add(p_dp_k, weight * dp, key, kept);
    });
    const Index at = warp.row * branches + b;
    const Logistic gate(convert<float>(p.gate_logits[at]));
    const float factor = gate.value() * softmax.normalizer();
    delta *= softmax.normalizer();
#pragma unroll
    for (int i = 0; i < N; ++i) sum[i] = fmaf(p.scale * factor, p_dp_k[i] - delta * p_k[i], sum[i]);
    if (warp.channel > 0) continue;
    statistics[at] = {softmax.shift, factor, delta};
    if (d_logits) d_logits[at] = convert<T>(gate.value() * gate.complement() * delta);
  }
  warp.store(dq, sum);
}

template <class T, int N>
__global__ void __launch_bounds__(threads, 6) key_gradients(const __grid_constant__ Problem<T> p, int branch,
                                                            const T* d_o, const Statistics* statistics, T* dk, T* dv) {
  const Warp<T, N> warp(p.channels);
  if (warp.row >= p.batches * p.keys[branch] * p.kv_heads) return;
  const T *key = p.k[branch] + warp.row * p.channels, *value = p.v[branch] + warp.row * p.channels;
  float key_sum[N] = {}, value_sum[N] = {};
  for_each_query(p, warp.row, branch, [&](Index row) {
    const T *query = p.q + row * p.channels, *cotangent = d_o + row * p.channels;
    const auto [shift, factor, delta] = statistics[row * branches + branch];
    // The score is rounded before the shift is taken off, as it was when it set the shift.
    const float weight = factor * expf(__fmul_rn(p.scale, warp.dot(query, key)) - shift);
    warp.add(key_sum, p.scale * weight * (warp.dot(cotangent, value) - delta), query);
    warp.add(value_sum, weight, cotangent);
  });
  warp.store(dk, key_sum);
  warp.store(dv, value_sum);
}

/// Calls `f.operator()<T, N>(problem)`.
template <class F>
void with_problem(Stream stream, const ops::Nsa& op, const F& f) {
  require(op.q.size(3) <= INT32_MAX / 2, "q has more channels than the GPU's kernels can count: ", op.q);
  const NsaBlocks blocks = NsaBlocks::of(op);
  const auto pooled = [&](const Tensor& x) { return block_means(stream, x, blocks, x.dtype()); };
  const Tensor q = op.q.dense(), k[branches]{pooled(op.kc), op.ks.dense(), op.kw.dense()},
               v[branches]{pooled(op.vc), op.vs.dense(), op.vw.dense()};
  const Index tokens = q.size(1), kv_heads = op.kc.size(2);
  with_float(q.dtype(), [&]<class T>() {
    const Problem<T> p{.q = q.data<T>(),
                       .k = {k[0].data<T>(), k[1].data<T>(), k[2].data<T>()},
                       .v = {v[0].data<T>(), v[1].data<T>(), v[2].data<T>()},
                       .gate_logits = op.gate_logits.data<T>(),
                       .block_idx = op.block_idx.data<int>(),
                       .batches = q.size(0),
                       .tokens = tokens,
                       .kv_heads = kv_heads,
                       .group = q.size(2) / kv_heads,
                       .slots = op.block_idx.size(3),
                       .window_size = std::min(op.window, tokens),
                       .keys = {k[0].size(1), tokens, tokens},
                       .blocks = blocks,
                       .channels = static_cast<int>(q.size(3)),
                       .scale = static_cast<float>(op.score_scale())};
    p.channels % 4 == 0 ? f.template operator()<T, 4>(p) : f.template operator()<T, 1>(p);
  });
}

}  // namespace

void nsa_general(Stream stream, const ops::Nsa& op) {
  with_problem(stream, op, [&]<class T, int N>(const Problem<T>& p) {
    launch(attend<T, N>, Warp<T, N>::grid(op.q.rows(), p.channels), stream, p, op.o.data<T>());
  });
}

void nsa_general_vjp(Stream stream, const ops::Nsa& op) {
  const NsaBlocks blocks = NsaBlocks::of(op);
  const auto pooled = [&](const Buffer& x) {
    return x.defined() ? empty({x.size(0), blocks.pooled_keys(), x.size(2), x.size(3)}, x.options()) : Tensor();
  };
  const Buffer dk[branches]{pooled(op.kc.grad), op.ks.grad, op.kw.grad},
      dv[branches]{pooled(op.vc.grad), op.vs.grad, op.vw.grad};
  const Buffer workspace =
      empty({op.q.rows(), branches, sizeof(Statistics) / sizeof(float)}, op.q.options(DType::fp32));
  auto* statistics = reinterpret_cast<Statistics*>(workspace.data<float>());
  with_problem(stream, op, [&]<class T, int N>(const Problem<T>& p) {
    const T* d_o = op.o.grad.data<T>();
    launch(query_gradients<T, N>, Warp<T, N>::grid(op.q.rows(), p.channels), stream, p, d_o, op.q.grad.data<T>(),
           op.gate_logits.grad.data<T>(), statistics);
    for (int b = 0; b < branches; ++b) {
      if (!dk[b].defined() && !dv[b].defined()) continue;
      launch(key_gradients<T, N>, Warp<T, N>::grid(p.batches * p.keys[b] * p.kv_heads, p.channels), stream, p, b, d_o,
             statistics, dk[b].data<T>(), dv[b].data<T>());
    }
  });
  if (op.kc.wants_grad()) spread_means(stream, op.kc.grad, dk[compression], blocks);
  if (op.vc.wants_grad()) spread_means(stream, op.vc.grad, dv[compression], blocks);
}

}  // namespace pb::cuda
