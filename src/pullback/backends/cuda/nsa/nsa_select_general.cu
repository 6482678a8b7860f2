// A thread owns one token's group of heads. It passes over the pooled keys once for each head's softmax, and once more
// for the importances, of which it keeps the best so far. A warp's tokens are neighbours, so they load a key together.
#include <pullback/backends/cuda/nsa/block_means.h>
#include <pullback/backends/cuda/nsa/nsa_general.h>

#include <pullback/backends/cuda/kit/online_softmax.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {
namespace {

/// Every tensor is dense.
template <class T>
struct Problem {
  const T* q;
  const float* means;
  int* block_idx;
  float2* softmaxes;   ///< [B, T, Hq]: the largest score, and the sum of exp(score - that)
  float* importances;  ///< [B, T, Hkv, top_k]
  Index rows, tokens, kv_heads, group, channels, top_k, init_blocks, local_blocks;
  NsaBlocks blocks;
  float scale;
};

/// The `room` most important of the blocks that are offered, which come, and stay, in ascending order.
struct Best {
  int* blocks;
  float* importances;
  Index room, count = 0, weakest = 0;

  __device__ void offer(Index block, float importance) {
    if (count == room) {
      if (importance <= importances[weakest]) return;
      --count;
      for (Index i = weakest; i < count; ++i) blocks[i] = blocks[i + 1], importances[i] = importances[i + 1];
    }
    blocks[count] = static_cast<int>(block), importances[count++] = importance;
    if (count < room) return;
    weakest = 0;
    for (Index i = 1; i < count; ++i) weakest = importances[i] <= importances[weakest] ? i : weakest;
  }
};

template <class T, int N>
__global__ void choose_blocks(const __grid_constant__ Problem<T> p) {
  const Index i = thread_index(), token = i % p.tokens, head = i / p.tokens % p.kv_heads,
              batch = i / p.tokens / p.kv_heads;
  if (i >= p.rows) return;
  const TokenRange history = p.blocks.history(static_cast<int>(token)), pooled = p.blocks.pooled(history);
  const Index row = (batch * p.tokens + token) * p.kv_heads + head, complete = pooled.size();
  const float* means = p.means + ((batch * p.blocks.pooled_keys() + pooled.begin) * p.kv_heads + head) * p.channels;
  const auto score = [&](Index query, Index block) {
    float sum = 0;
    for (Index c = 0; c < p.channels; c += N) {
      const auto x = Pack<T, N>::load(p.q + query * p.channels + c);
      const auto y = Pack<float, N>::load(means + block * p.kv_heads * p.channels + c);
#pragma unroll
      for (int n = 0; n < N; ++n) sum = fmaf(convert<float>(x[n]), y[n], sum);
    }
    return __fmul_rn(p.scale, sum);
  };

  // The blocks before `first` and from `local` on are forced.
  const Index begun = p.blocks.begun(history), first = std::min(p.init_blocks, begun);
  const Index local = std::max(begun - p.local_blocks, first);
  int* slots = p.block_idx + row * p.top_k;
  Best best{slots + first, p.importances + row * p.top_k, p.top_k - first - (begun - local)};

  for (Index query = row * p.group; query < (row + 1) * p.group; ++query) {
    SerialSoftmax softmax;
    for (Index block = 0; block < complete; ++block) softmax.meet(score(query, block));
    p.softmaxes[query] = {softmax.shift, softmax.total};
  }
#pragma unroll 1
  for (Index block = first; block < std::min(local, complete) && best.room > 0; ++block) {
    float importance = 0;
    for (Index query = row * p.group; query < (row + 1) * p.group; ++query) {
      importance += expf(score(query, block) - p.softmaxes[query].x) / p.softmaxes[query].y;
    }
    best.offer(block, fmaxf(importance, 0));  // NaN counts as 0
  }

  for (Index block = 0; block < first; ++block) slots[block] = static_cast<int>(block);
  for (Index slot = first + best.count, block = local; slot < p.top_k; ++slot, ++block) {
    slots[slot] = block < begun ? static_cast<int>(block) : -1;
  }
}

}  // namespace

void nsa_select_general(Stream stream, const ops::NsaSelect& op) {
  const NsaBlocks blocks = NsaBlocks::of(op);
  const Tensor q = op.q.dense(), means = block_means(stream, op.kc, blocks, DType::fp32);
  const Buffer softmaxes = empty({q.rows(), 2}, means.options()),
               importances = empty(op.block_idx.shape(), means.options());
  with_float(q.dtype(), [&]<class T>() {
    const Problem<T> p{.q = q.data<T>(),
                       .means = means.data<float>(),
                       .block_idx = op.block_idx.data<int>(),
                       .softmaxes = reinterpret_cast<float2*>(softmaxes.data<float>()),
                       .importances = importances.data<float>(),
                       .rows = op.block_idx.rows(),
                       .tokens = q.size(1),
                       .kv_heads = means.size(2),
                       .group = q.size(2) / means.size(2),
                       .channels = q.size(3),
                       .top_k = op.top_k,
                       .init_blocks = op.init_blocks,
                       .local_blocks = op.local_blocks,
                       .blocks = blocks,
                       .scale = static_cast<float>(op.score_scale())};
    with_pack<T>(p.channels % pack_size<T> == 0,
                 [&]<int N>() { launch(choose_blocks<T, N>, per_item(p.rows, 64), stream, p); });
  });
}

}  // namespace pb::cuda
