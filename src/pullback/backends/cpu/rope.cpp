#include <pullback/backends/cpu/parallel.h>
#include <pullback/backends/heads.h>
#include <pullback/ops/rope.h>

#include <cmath>

namespace pb::ops {
namespace {

/// Turns the pairs of one head: `step` apart, with `gap` between their two channels. The order of operations is the
/// GPU's. `to` may be `from`.
template <class T>
void turn_pairs(T* to, const T* from, Index step, Index gap, std::span<const float> cos, std::span<const float> sin,
                T sign) {
#pragma omp simd
  for (Index i = 0; i < std::ssize(cos); ++i) {
    const T a = from[i * step], b = from[i * step + gap], c = cos[i], s = sign * sin[i];
    to[i * step] = std::fma(a, c, -(b * s));
    to[i * step + gap] = std::fma(a, s, b * c);
  }
}

/// Writes `from`, turned forwards (sign 1) or backwards (-1), to `to`: either a dense tensor or `from` itself.
template <bool InPlace>
void turn(const Rotary<InPlace>& op, const Buffer& to, const Tensor& from, float sign) {
  const Index tokens = to.size(1), heads = to.size(2), channels = to.size(3), pairs = op.cos.cols(),
              rows = op.cos.rows();
  const int* positions = op.positions.template data<int>();
  for (Index i = 0; positions && i < op.positions.numel(); ++i) {
    require(positions[i] >= 0 && positions[i] < rows, "positions holds ", positions[i], ", outside [0, ", rows, ")");
  }
  const Tensor source = InPlace || from.stride(3) == 1 ? from : from.copy();
  with_type<double, float>(to.dtype(), [&]<class T>() {
    const Heads<T> out = heads_of<T>(to);
    const Heads<const T> in = heads_of<const T>(source);
    const Index stride = in.channel_stride;
    cpu::parallel_for(to.size(0) * tokens, cpu::row_grain(heads * channels), [&](Index begin, Index end) {
      for (Index token = begin; token < end; ++token) {
        const Index b = token / tokens, t = token % tokens, row = positions ? positions[token] : t;
        const auto cos = op.cos.template row<float>(row), sin = op.sin.template row<float>(row);
        for (Index h = 0; h < heads; ++h) {
          T* y = out.at(b, t, h);
          const T* x = in.at(b, t, h);
          if (op.style == RopeStyle::interleaved) {
            turn_pairs<T>(y, x, 2 * stride, stride, cos, sin, sign);
          } else {
            turn_pairs<T>(y, x, stride, pairs * stride, cos, sin, sign);
          }
          if (!InPlace) std::copy(x + 2 * pairs, x + channels, y + 2 * pairs);
        }
      }
    });
  });
}

}  // namespace

template <bool InPlace>
void Rotary<InPlace>::cpu() {
  turn(*this, y, x, 1);
}

template <bool InPlace>
void Rotary<InPlace>::cpu_vjp() {
  if (InPlace) x.grad = y.take_grad();
  turn(*this, x.grad, InPlace ? x.grad : y.grad, -1);
}

template void Rope::cpu();
template void Rope::cpu_vjp();
template void RopeInPlace::cpu();
template void RopeInPlace::cpu_vjp();

}  // namespace pb::ops
