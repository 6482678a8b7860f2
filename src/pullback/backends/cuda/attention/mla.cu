// mla_kv_assemble, which only has to keep memory busy. A warp takes one token, so that it reads and writes whole rows
// at about one time, and can sum over the heads with shuffles. `mla_q_rope` is in rope.cu.
#include <pullback/backends/heads.h>
#include <pullback/ops/mla.h>

#include <bit>
#include <pullback/backends/cuda/kit/occupancy.cuh>
#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/ops/rotary.cuh>

namespace pb::cuda {
namespace {

constexpr int block_threads = 128, resident_blocks = blocks_to_fit(6, 3);
constexpr unsigned whole_warp = 0xFFFFFFFF;
constexpr const char* bad_position = "mla_kv_assemble: positions holds {0}, outside [0, {1})";

/// The token of this thread's warp.
struct Token {
  __device__ explicit Token(Index tokens)
      : number(thread_index() / 32), batch(number / tokens), t(number - batch * tokens) {}

  Index number, batch, t;
};

__device__ int lane() { return static_cast<int>(threadIdx.x % 32); }

/// The same channels of every head, from one tensor to another.
template <class T>
struct Transfer {
  Heads<T> to;
  Heads<const T> from;
  Index heads = 0, channels = 0;
  int lane_bits = 0;  ///< The log of the number of lanes that share a head.

  Transfer() = default;
  Transfer(const Buffer& target, const Tensor& source, int pack)
      : to(heads_of<T>(target)),
        from(heads_of<const T>(source)),
        heads(target.size(2)),
        channels(target.size(3)),
        lane_bits(std::bit_width(static_cast<unsigned>(std::clamp<Index>(channels / pack, 1, 32) - 1))) {}

  /// A lane starts its loads from eight heads before it stores the first.
  template <int N>
  __device__ void copy(const Token& token) const {
    constexpr int depth = 8;
    const int head_step = 32 >> lane_bits;
    const Index from_step = head_step * from.head_stride, to_step = head_step * to.head_stride;
#pragma unroll 1
    for (Index c = (lane() & ((1 << lane_bits) - 1)) * N; c < channels; c += N << lane_bits) {
#pragma unroll 1
      for (Index h = lane() >> lane_bits; h < heads; h += depth * head_step) {
        const T* source = channel_at<N>(from.at(token.batch, token.t, h), c, from.channel_stride);
        T* target = channel_at<N>(to.at(token.batch, token.t, h), c, to.channel_stride);
        const int left = static_cast<int>(min(heads - h, Index{depth * 32}));
        Pack<T, N> packs[depth];
#pragma unroll
        for (int i = 0; i < depth; ++i) {
          if (i * head_step < left) packs[i] = Pack<T, N>::load(source + i * from_step);
        }
#pragma unroll
        for (int i = 0; i < depth; ++i) {
          if (i * head_step < left) store_whole(target + i * to_step, packs[i]);
        }
      }
    }
  }
};

template <class T>
struct Assembly {
  Transfer<T> keys, shared;  ///< `shared` reads k_pe for every head.
  RotaryTables tables;
  Index tokens, all_tokens;
};

/// With tables, each group of four lanes turns the whole of k_pe, and writes it to every eighth head.
template <class T, int N>
__global__ void __launch_bounds__(block_threads, resident_blocks) assemble(const Assembly<T> a) {
  const Token token(a.tokens);
  if (token.number >= a.all_tokens) return;
  a.keys.template copy<N>(token);
  const Index pairs = a.tables.pairs;
  if (pairs == 0) return a.shared.template copy<N>(token);

  const auto& [to, from, heads, channels, lane_bits] = a.shared;
#pragma unroll 1
  for (Index pair = lane() % 4 * N; pair < pairs; pair += 4 * N) {
    const auto x =
        Pairs<T, N, RopeStyle::interleaved>::load(from.at(token.batch, token.t, 0), from.channel_stride, pair, pairs);
    const auto y = x.template turned<RopeStyle::half>(a.tables.template at<N>(token.number, token.t, pair));
#pragma unroll 1
    for (Index h = lane() / 4; h < heads; h += 8) y.store(to.at(token.batch, token.t, h), 1, pair, pairs);
  }
}

/// A gradient that nobody wants has no channels.
template <class T>
struct Disassembly {
  Transfer<T> keys, values;
  Heads<const T> terms;  ///< The rotary channels of k's cotangent.
  T* sums;               ///< The gradient of k_pe.
  RotaryTables tables;
  Index heads, channels, tokens, all_tokens;
};

/// The sum over the heads of N channels, rounded. Lanes l, l + 8, l + 16 and l + 24 are its four accumulators, and must
/// ask for the same channels. The whole warp calls it, with `wanted` false in lanes that have none.
template <class T, int N>
__device__ Pack<T, N> sum_heads(const Disassembly<T>& a, const Token& token, Index channel, bool wanted) {
  constexpr int depth = 4, accumulators = ops::MlaKvAssemble::accumulators;
  const Index step = accumulators * a.terms.head_stride;
  float sum[N] = {};
#pragma unroll 1
  for (Index h = lane() / 8; wanted && h < a.heads; h += depth * accumulators) {
    const T* first = channel_at<N>(a.terms.at(token.batch, token.t, h), channel, a.terms.channel_stride);
    Pack<T, N> terms[depth] = {};  // adding +0 changes no sum that began as +0
#pragma unroll
    for (int i = 0; i < depth; ++i) {
      if (h + i * accumulators < a.heads) terms[i] = Pack<T, N>::load(first + i * step);
    }
#pragma unroll
    for (int i = 0; i < depth * N; ++i) sum[i % N] += convert<float>(terms[i / N][i % N]);
  }
  return make_pack<T, N>([&](int i) {
    const auto part = [&](int r) { return __shfl_sync(whole_warp, sum[i], lane() % 8 + 8 * r); };
    const float a0 = part(0), a1 = part(1), a2 = part(2), a3 = part(3);
    return a0 + a1 + a2 + a3;
  });
}

/// A round sums eight packs of channels. With tables, those are four packs of each half, which hold whole pairs.
template <class T, int N>
__global__ void __launch_bounds__(block_threads, resident_blocks) disassemble(const Disassembly<T> a) {
  const Token token(a.tokens);
  if (token.number >= a.all_tokens) return;
  a.keys.template copy<N>(token);
  a.values.template copy<N>(token);

  const Index pairs = a.tables.pairs;
  T* row = a.sums + token.number * a.channels;
#pragma unroll 1
  for (Index done = 0; done < a.channels; done += 8 * N) {
    const Index pair = done / 2 + lane() % 4 * N;
    const Index channel = pairs > 0 ? pair + lane() / 4 % 2 * pairs : done + lane() % 8 * N;
    const bool wanted = pairs > 0 ? pair < pairs : channel < a.channels;
    const Pack<T, N> sum = sum_heads<T, N>(a, token, channel, wanted);
    if (pairs == 0) {
      if (wanted && lane() < 8) store_whole(row + channel, sum);
      continue;
    }
    const Pairs<T, N, RopeStyle::half> g{
        sum, make_pack<T, N>([&](int i) { return __shfl_down_sync(whole_warp, convert<float>(sum[i]), 4); })};
    if (wanted && lane() < 4) {
      g.template turned<RopeStyle::interleaved>(a.tables.template at<N>(token.number, token.t, pair))
          .store(row, 1, pair, pairs);
    }
  }
}

/// Whether packs can move the heads of all these tensors, and never cross the middle of the rotary channels.
template <class T>
bool takes_packs(std::initializer_list<Tensor> tensors, const RotaryTables& tables) {
  return std::ranges::all_of(tensors, has_aligned_heads) && tables.pairs % pack_size<T> == 0;
}

}  // namespace
}  // namespace pb::cuda

namespace pb::ops {

void MlaKvAssemble::cuda(Stream stream) {
  using namespace cuda;
  v = kv_latent.narrowed(3, d_nope, kv_latent.cols() - d_nope);
  const Tensor keys = kv_latent.narrowed(3, 0, d_nope), plain = k.narrowed(3, 0, d_nope);
  const Tensor rotary = k.narrowed(3, d_nope, k_pe.cols());
  const Tensor shared = k_pe.view(rotary.shape(), {k_pe.stride(0), k_pe.stride(1), 0, k_pe.stride(2)});
  const RotaryTables tables = rotary_tables(cos, sin, positions, 1, bad_position);
  const Index tokens = k.size(1), all_tokens = k.size(0) * tokens;
  with_float(k.dtype(), [&]<class T>() {
    with_pack<T>(takes_packs<T>({keys, plain, rotary, shared}, tables), [&]<int N>() {
      const Assembly<T> a{{plain, keys, N}, {rotary, shared, N}, tables, tokens, all_tokens};
      launch(assemble<T, N>, per_item(32 * all_tokens, block_threads), stream, a);
    });
  });
}

void MlaKvAssemble::cuda_vjp(Stream stream) {
  using namespace cuda;
  const Tensor keys = k.grad.narrowed(3, 0, d_nope), terms = k.grad.narrowed(3, d_nope, k_pe.cols());
  const RotaryTables tables = rotary_tables(cos, sin, positions, -1, bad_position);
  with_float(k.dtype(), [&]<class T>() {
    with_pack<T>(takes_packs<T>({keys, terms, v.grad}, tables), [&]<int N>() {
      Disassembly<T> a{.terms = heads_of<const T>(terms),
                       .sums = k_pe.grad.data<T>(),
                       .tables = tables,
                       .heads = k.size(2),
                       .channels = k_pe.wants_grad() ? k_pe.cols() : 0,
                       .tokens = k.size(1),
                       .all_tokens = k.size(0) * k.size(1)};
      if (kv_latent.wants_grad()) {
        a.keys = {kv_latent.grad.narrowed(3, 0, d_nope), keys, N};
        a.values = {kv_latent.grad.narrowed(3, d_nope, v.cols()), v.grad, N};
      }
      launch(disassemble<T, N>, per_item(32 * a.all_tokens, block_threads), stream, a);
    });
  });
}

}  // namespace pb::ops
