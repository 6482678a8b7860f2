#include <pullback/backends/cpu/parallel.h>
#include <pullback/backends/heads.h>
#include <pullback/backends/rotation.h>

#include <cmath>

namespace pb::ops {
namespace {

/// The pairs of one head: `step` apart, with `gap` between their two channels.
template <class T>
struct Pairs {
  Pairs(T* first, RopeStyle style, Index count, Index stride)
      : data(first),
        step(style == RopeStyle::half ? stride : 2 * stride),
        gap(style == RopeStyle::half ? count * stride : stride) {}

  T* data;
  Index step, gap;
};

/// The order of operations is the GPU's. `to` may be `from`, if they have one style.
template <class T>
void turn_pairs(Pairs<T> to, Pairs<const T> from, std::span<const float> cos, std::span<const float> sin, T sign) {
#pragma omp simd
  for (Index i = 0; i < std::ssize(cos); ++i) {
    const T a = from.data[i * from.step], b = from.data[i * from.step + from.gap], c = cos[i], s = sign * sin[i];
    to.data[i * to.step] = std::fma(a, c, -(b * s));
    to.data[i * to.step + to.gap] = std::fma(a, s, b * c);
  }
}

/// `to` is either a dense tensor or `from` itself.
void turn(const Buffer& to, const Tensor& from, const Rotation& r) {
  const Index tokens = to.size(1), heads = to.size(2), channels = to.size(3), pairs = r.cos.cols(), rows = r.cos.rows();
  const int* positions = r.positions.data<int>();
  for (Index i = 0; positions && i < r.positions.numel(); ++i) {
    require(positions[i] >= 0 && positions[i] < rows, "positions holds ", positions[i], ", outside [0, ", rows, ")");
  }
  const bool in_place = to.is(from);
  const Tensor source = in_place || from.stride(3) == 1 ? from : from.copy();
  const Tensor rotary = source.narrowed(3, r.start, r.channels());
  // Pairs that move would overwrite others that are still to be read.
  const Tensor unturned = in_place && r.from != r.to ? rotary.copy() : rotary;
  with_type<double, float>(to.dtype(), [&]<class T>() {
    const Heads<T> out = heads_of<T>(to);
    const Heads<const T> in = heads_of<const T>(unturned), whole = heads_of<const T>(source);
    const Index kept = in_place ? 0 : channels - r.channels(), kept_start = in_place ? 0 : r.kept_start();
    cpu::parallel_for(to.size(0) * tokens, cpu::row_grain(heads * channels), [&](Index begin, Index end) {
      for (Index token = begin; token < end; ++token) {
        const Index b = token / tokens, t = token % tokens, row = positions ? positions[token] : t;
        const auto cos = r.cos.row<float>(row), sin = r.sin.row<float>(row);
        for (Index h = 0; h < heads; ++h) {
          T* y = out.at(b, t, h);
          turn_pairs<T>({y + r.start * out.channel_stride, r.to, pairs, out.channel_stride},
                        {in.at(b, t, h), r.from, pairs, in.channel_stride}, cos, sin, r.sign);
          std::copy_n(whole.at(b, t, h) + kept_start, kept, y + kept_start);
        }
      }
    });
  });
}

}  // namespace

template <bool InPlace>
void Rotary<InPlace>::cpu() {
  turn(y, x, rotation_of(*this));
}

template <bool InPlace>
void Rotary<InPlace>::cpu_vjp() {
  x.grad = room_for(y.grad);
  turn(x.grad, y.grad, rotation_of(*this).transposed());
}

template <bool InPlace>
void MlaQRotary<InPlace>::cpu() {
  turn(q_out, q, rotation_of(*this));
}

template <bool InPlace>
void MlaQRotary<InPlace>::cpu_vjp() {
  q.grad = room_for(q_out.grad);
  turn(q.grad, q_out.grad, rotation_of(*this).transposed());
}

template void Rope::cpu();
template void Rope::cpu_vjp();
template void RopeInPlace::cpu();
template void RopeInPlace::cpu_vjp();
template void MlaQRope::cpu();
template void MlaQRope::cpu_vjp();
template void MlaQRopeInPlace::cpu();
template void MlaQRopeInPlace::cpu_vjp();

}  // namespace pb::ops
