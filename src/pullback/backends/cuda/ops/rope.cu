// Rotary embedding, which only has to keep memory busy.
//
// A thread takes two packs of channels that hold whole pairs, in up to four heads of one token. It starts all their
// loads before the first store, and reads its part of the tables once. Out of place, further threads copy the channels
// that do not turn, a pack each. In place, pairs that change their style land on those of other threads, so a head must
// lie within one warp, whose stores wait for its loads.
#include <pullback/backends/heads.h>
#include <pullback/backends/rotation.h>

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/ops/rotary.cuh>

namespace pb::cuda {
namespace {

constexpr int heads_per_thread = 4;

template <class T>
struct Turn {
  Heads<T> to;
  Heads<const T> from;
  RotaryTables tables;
  Index start, kept_start;  ///< The first channel that turns, and the first that does not.
  Index tokens, heads;
  Index slots, head_lanes, threads;  ///< A token has `head_lanes` sets of heads, and a set has `slots` threads.
};

template <class T, int N, RopeStyle From, RopeStyle To>
__global__ void turn_heads(const Turn<T> a) {
  const Index thread = thread_index();
  if (thread >= a.threads) return;
  const Index set = thread / a.slots, token = set / a.head_lanes, batch = token / a.tokens,
              t = token - batch * a.tokens;
  const Index first_head = set - token * a.head_lanes, pair = (thread - set * a.slots) * N, pairs = a.tables.pairs;
  const bool turns = pair < pairs;
  const Index channel = turns ? a.start : a.kept_start + pair - pairs;
  const T* from = channel_at<N>(a.from.at(batch, t, first_head), channel, a.from.channel_stride);
  T* to = channel_at<N>(a.to.at(batch, t, first_head), channel, a.to.channel_stride);
  const Index from_step = a.head_lanes * a.from.head_stride, to_step = a.head_lanes * a.to.head_stride;
  const auto has_head = [&](int i) { return first_head + i * a.head_lanes < a.heads; };

  using Source = Pairs<T, N, From>;
  Source x[heads_per_thread];
#pragma unroll
  for (int i = 0; i < heads_per_thread; ++i) {
    if (!has_head(i)) break;
    const auto load = [&](Index c) {
      return Pack<T, N>::load(channel_at<N>(from + i * from_step, c, a.from.channel_stride));
    };
    x[i].packs[0] = load(turns ? Source::channel(0, pair, pairs) : 0);
    if (turns) x[i].packs[1] = load(Source::channel(1, pair, pairs));
  }
  const Angles<N> angles = turns ? a.tables.template at<N>(token, t, pair) : Angles<N>{};
  if constexpr (From != To) __syncwarp();

#pragma unroll
  for (int i = 0; i < heads_per_thread; ++i) {
    if (!has_head(i)) break;
    if (turns) {
      x[i].template turned<To>(angles).store(to + i * to_step, a.to.channel_stride, pair, pairs);
    } else {
      store_whole(to + i * to_step, x[i].packs[0]);
    }
  }
}

template <class T, int N>
auto* kernel_for(RopeStyle from, RopeStyle to) {
  constexpr RopeStyle half = RopeStyle::half, interleaved = RopeStyle::interleaved;
  if (from == half) return to == half ? turn_heads<T, N, half, half> : turn_heads<T, N, half, interleaved>;
  return to == half ? turn_heads<T, N, interleaved, half> : turn_heads<T, N, interleaved, interleaved>;
}

/// `to` is either a dense tensor or `from` itself.
void turn(Stream stream, Buffer to, Tensor from, Rotation r) {
  const bool in_place = to.is(from);
  if (in_place) from = to = to.narrowed(3, std::exchange(r.start, 0), r.channels());
  const Index pairs = r.cos.cols(), head_lanes = ceil_div(to.size(2), heads_per_thread);
  with_float(to.dtype(), [&]<class T>() {
    with_pack<T>(has_aligned_heads(to) && has_aligned_heads(from) && pairs % pack_size<T> == 0, [&]<int N>() {
      const Index slots = (to.size(3) - pairs) / N;
      if (in_place && r.from != r.to && 32 % slots != 0) from = from.copy();  // a head would straddle two warps
      const Turn<T> a{.to = heads_of<T>(to),
                      .from = heads_of<const T>(from),
                      .tables = rotary_tables(r.cos, r.sin, r.positions, r.sign, r.fault),
                      .start = r.start,
                      .kept_start = r.kept_start(),
                      .tokens = to.size(1),
                      .heads = to.size(2),
                      .slots = slots,
                      .head_lanes = head_lanes,
                      .threads = to.size(0) * to.size(1) * head_lanes * slots};
      launch(kernel_for<T, N>(r.from, r.to), per_item(a.threads, 128), stream, a);
    });
  });
}

}  // namespace
}  // namespace pb::cuda

namespace pb::ops {

template <bool InPlace>
void Rotary<InPlace>::cuda(Stream stream) {
  cuda::turn(stream, y, x, rotation_of(*this));
}

template <bool InPlace>
void Rotary<InPlace>::cuda_vjp(Stream stream) {
  x.grad = room_for(y.grad);
  cuda::turn(stream, x.grad, y.grad, rotation_of(*this).transposed());
}

template <bool InPlace>
void MlaQRotary<InPlace>::cuda(Stream stream) {
  cuda::turn(stream, q_out, q, rotation_of(*this));
}

template <bool InPlace>
void MlaQRotary<InPlace>::cuda_vjp(Stream stream) {
  q.grad = room_for(q_out.grad);
  cuda::turn(stream, q.grad, q_out.grad, rotation_of(*this).transposed());
}

template void Rope::cuda(Stream);
template void Rope::cuda_vjp(Stream);
template void RopeInPlace::cuda(Stream);
template void RopeInPlace::cuda_vjp(Stream);
template void MlaQRope::cuda(Stream);
template void MlaQRope::cuda_vjp(Stream);
template void MlaQRopeInPlace::cuda(Stream);
template void MlaQRopeInPlace::cuda_vjp(Stream);

}  // namespace pb::ops
