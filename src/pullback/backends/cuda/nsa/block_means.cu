// Each thread takes one run of channels. In the means it walks down a block; such threads are few, so each keeps
// many loads in flight.
#include <pullback/backends/cuda/nsa/block_means.h>
#include <pullback/backends/heads.h>

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {
namespace {

constexpr int threads = 64, in_flight = 16;

template <class From, class To, int N>
__global__ void __launch_bounds__(threads, 8)
    average(const Heads<const From> x, To* means, Index elements, Index heads, Index channels, const NsaBlocks blocks) {
  const Index i = thread_index() * N, row = i / channels, key = row / heads;
  if (i >= elements) return;
  const TokenRange block = blocks.block(static_cast<int>(key % blocks.pooled_keys()));
  const From* from = x.at(key / blocks.pooled_keys(), block.begin, row % heads) + i % channels * x.channel_stride;
  float sum[N] = {};
#pragma unroll 1
  for (int left = block.size(); left > 0; left -= in_flight) {
    Pack<From, N> packs[in_flight] = {};
#pragma unroll
    for (int u = 0; u < in_flight; ++u, from += x.token_stride) {
      if (u < left) packs[u] = Pack<From, N>::load(from);
    }
#pragma unroll
    for (int n = 0; n < in_flight * N; ++n) sum[n % N] += convert<float>(packs[n / N][n % N]);
  }
  make_pack<To, N>([&](int c) { return sum[c] / static_cast<float>(blocks.size); }).store(means + i);
}

template <class T, int N>
__global__ void spread(const T* means, T* to, Index elements, Index width, const NsaBlocks blocks) {
  const Index i = thread_index() * N;
  if (i >= elements) return;
  const Index token = i / width, batch = token / blocks.tokens;
  const int key = blocks.key_of(static_cast<int>(token % blocks.tokens));
  Pack<T, N> mean{};
  if (key >= 0) mean = Pack<T, N>::load(means + (batch * blocks.pooled_keys() + key) * width + i % width);
  const float share = 1 / static_cast<float>(blocks.size);
  make_pack<T, N>([&](int c) { return convert<float>(mean[c]) * share; }).store(to + i);
}

}  // namespace

Tensor block_means(Stream stream, const Tensor& x, const NsaBlocks& blocks, DType dtype) {
  const Buffer means = empty({x.size(0), blocks.pooled_keys(), x.size(2), x.size(3)}, x.options(dtype));
  with_float(x.dtype(), [&]<class T>() {
    with_pack<T>(has_aligned_heads(x), [&]<int N>() {
      const auto write = [&]<class To>(To* to) {
        launch(average<T, To, N>, per_item(means.numel() / N, threads), stream, heads_of<const T>(x), to, means.numel(),
               x.size(2), x.size(3), blocks);
      };
      dtype == x.dtype() ? write(means.data<T>()) : write(means.data<float>());
    });
  });
  return means;
}

void spread_means(Stream stream, const Buffer& to, const Tensor& means, const NsaBlocks& blocks) {
  const Tensor dense = means.dense();
  with_float(to.dtype(), [&]<class T>() {
    with_pack<T>(to.is_aligned() && to.size(3) % pack_size<T> == 0, [&]<int N>() {
      launch(spread<T, N>, per_item(to.numel() / N), stream, dense.data<T>(), to.data<T>(), to.numel(),
             to.size(2) * to.size(3), blocks);
    });
  });
}

}  // namespace pb::cuda
