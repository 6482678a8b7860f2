// Rotary embedding, which only has to keep memory busy.
//
// A thread takes two packs of channels that hold whole pairs, in up to four heads of one token. It starts all their
// loads before the first store, and reads its part of the tables once. No other thread touches those channels, so the
// same kernel works in place. Out of place, further threads copy the channels that do not turn, a pack each.
#include <pullback/backends/heads.h>
#include <pullback/ops/rope.h>

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {
namespace {

constexpr int heads_per_thread = 4;

template <class T>
struct Turn {
  Heads<T> to;
  Heads<const T> from;
  const float *cos, *sin;
  const int* positions;
  Index tokens, heads, pairs, table_rows;
  Index slots, head_lanes, threads;  ///< A token has `head_lanes` sets of heads, and a set has `slots` threads.
  float sign;                        ///< Of sin: -1 in the VJP.
  Fault bad_position;
};

template <class T, int N, RopeStyle Style>
__global__ void turn_heads(const Turn<T> a) {
  using Channels = Pack<T, N>;
  constexpr bool half = Style == RopeStyle::half;
  const Index thread = thread_index();
  if (thread >= a.threads) return;
  const Index set = thread / a.slots, token = set / a.head_lanes, batch = token / a.tokens, t = token % a.tokens;
  const Index pair = thread % a.slots * N;
  const bool turns = pair < a.pairs;
  const Index first = !turns ? a.pairs + pair : half ? pair : 2 * pair, second = first + (half ? a.pairs : N);
  const Index channel_stride = N > 1 ? 1 : a.from.channel_stride, to_stride = N > 1 ? 1 : a.to.channel_stride;
  const auto head = [&](int i) { return set % a.head_lanes + i * a.head_lanes; };

  Channels x[heads_per_thread][2];
#pragma unroll
  for (int i = 0; i < heads_per_thread; ++i) {
    if (head(i) >= a.heads) break;
    x[i][0] = Channels::load(a.from.at(batch, t, head(i)) + first * channel_stride);
    if (turns) x[i][1] = Channels::load(a.from.at(batch, t, head(i)) + second * channel_stride);
  }

  const Index row = a.positions ? a.positions[token] : t;
  Pack<float, N> cos{}, sin{};
  if (row < 0 || row >= a.table_rows) {
    a.bad_position.report(row, a.table_rows);
  } else if (turns) {
    cos = Pack<float, N>::load(a.cos + row * a.pairs + pair);
    sin = Pack<float, N>::load(a.sin + row * a.pairs + pair);
  }

#pragma unroll
  for (int i = 0; i < heads_per_thread; ++i) {
    if (head(i) >= a.heads) break;
    T* y = a.to.at(batch, t, head(i));
    if (!turns) {
      x[i][0].store(y + first * to_stride);
      continue;
    }
    // Element e of the thread's 2 N channels. The intrinsics pin the order of roundings, so all forms give the same
    // bits.
    const auto turned = [&](int e) {
      const int j = half ? e % N : e / 2, low = half ? j : 2 * j, high = half ? N + j : 2 * j + 1;
      const float u = x[i][low / N][low % N], w = x[i][high / N][high % N], c = cos[j], s = a.sign * sin[j];
      return e == low ? __fmaf_rn(u, c, -__fmul_rn(w, s)) : __fmaf_rn(u, s, __fmul_rn(w, c));
    };
    make_pack<T, N>(turned).store(y + first * to_stride);
    make_pack<T, N>([&](int e) { return turned(N + e); }).store(y + second * to_stride);
  }
}

/// Writes `from`, turned forwards (sign 1) or backwards (-1), to `to`, which is `from` itself if `InPlace`.
template <bool InPlace>
void turn(Stream stream, const ops::Rotary<InPlace>& op, const Buffer& to, const Tensor& from, float sign) {
  const Index pairs = op.cos.cols(), copied = InPlace ? 0 : to.size(3) - 2 * pairs;
  const Index head_lanes = ceil_div(to.size(2), heads_per_thread);
  const Fault bad_position =
      fault(InPlace ? "rope_: positions holds {0}, outside [0, {1})" : "rope: positions holds {0}, outside [0, {1})");
  with_float(to.dtype(), [&]<class T>() {
    with_pack<T>(has_aligned_heads(to) && has_aligned_heads(from) && pairs % pack_size<T> == 0, [&]<int N>() {
      const Index slots = (pairs + copied) / N;
      const Turn<T> a{.to = heads_of<T>(to),
                      .from = heads_of<const T>(from),
                      .cos = op.cos.template data<float>(),
                      .sin = op.sin.template data<float>(),
                      .positions = op.positions.template data<int>(),
                      .tokens = to.size(1),
                      .heads = to.size(2),
                      .pairs = pairs,
                      .table_rows = op.cos.rows(),
                      .slots = slots,
                      .head_lanes = head_lanes,
                      .threads = to.size(0) * to.size(1) * head_lanes * slots,
                      .sign = sign,
                      .bad_position = bad_position};
      launch(op.style == RopeStyle::half ? turn_heads<T, N, RopeStyle::half> : turn_heads<T, N, RopeStyle::interleaved>,
             per_item(a.threads), stream, a);
    });
  });
}

}  // namespace
}  // namespace pb::cuda

namespace pb::ops {

template <bool InPlace>
void Rotary<InPlace>::cuda(Stream stream) {
  cuda::turn(stream, *this, y, x, 1);
}

template <bool InPlace>
void Rotary<InPlace>::cuda_vjp(Stream stream) {
  if (InPlace) x.grad = y.take_grad();
  cuda::turn(stream, *this, x.grad, InPlace ? x.grad : y.grad, -1);
}

template void Rope::cuda(Stream);
template void Rope::cuda_vjp(Stream);
template void RopeInPlace::cuda(Stream);
template void RopeInPlace::cuda_vjp(Stream);

}  // namespace pb::ops
