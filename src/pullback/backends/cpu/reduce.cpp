#include <pullback/backends/cpu/eigen.h>
#include <pullback/backends/joint_layout.h>
#include <pullback/core/layout.h>
#include <pullback/ops/statistics.h>

#pragma GCC diagnostic ignored "-Wignored-attributes"  // of a packet, as a template argument

namespace pb::ops {
namespace {

namespace eigen = Eigen::internal;

/// Sums, or multiplies, the middle axis of [outer, length, inner].
template <bool Product, class T>
class Cascade {
 public:
  /// Reduces short pieces of the axis, then their results in the same way. The pieces are the threads' tasks, and a
  /// sum's rounding error grows with the number of levels, not with the length.
  static void run(T* y, const T* x, Index outer, Index length, Index inner) {
    constexpr Index strip = 2048;
    const Index piece = inner == 1 ? 2048 : inner < narrow ? 512 : 64;
    const Index pieces = ceil_div(length, piece), strips = ceil_div(inner, strip);
    std::vector<T> partial(pieces > 1 ? outer * pieces * inner : 0);
    T* results = pieces > 1 ? partial.data() : y;
    const Index grain = cpu::row_grain(std::min(length, piece) * std::min(inner, strip));
    cpu::parallel_for(outer * pieces * strips, grain, [&](Index begin, Index end) {
      if (pieces == 1 && inner == 1) {  // a division for each short row would cost more than its sum
        for (Index row = begin; row < end; ++row) results[row] = of_row(x + row * length, length);
        return;
      }
      for (Index task = begin; task < end; ++task) {
        const Index row = task / strips, column = task % strips * strip;
        const Index first = row % pieces * piece, count = std::min(piece, length - first);
        const T* from = x + (row / pieces * length + first) * inner + column;
        T* to = results + row * inner + column;
        if (inner == 1) {
          *to = of_row(from, count);
        } else if (inner < narrow && count >= 4 * fold) {
          of_narrow_columns(to, from, count, inner);
        } else {
          of_columns(to, from, count, inner, std::min(strip, inner - column));
        }
      }
    });
    if (pieces > 1) run(y, results, outer, pieces, inner);
  }

 private:
  using Packet = eigen::packet_traits<T>::type;
  static constexpr Index side = eigen::packet_traits<T>::size, narrow = 32, fold = 8;
  static constexpr T neutral = Product ? 1 : 0;

  static auto join(const auto& a, const auto& b) { return Product ? eigen::pmul(a, b) : eigen::padd(a, b); }

  [[gnu::flatten]] static T of_row(const T* from, Index count) {
    const auto at = [&](Index i) { return eigen::ploadu<Packet>(from + i); };
    T total = neutral;
    Index i = 0;
    if (count >= side) {
      Packet lanes = at(0);
      for (i = side; i + 4 * side <= count; i += 4 * side) {
        lanes = join(lanes, join(join(at(i), at(i + side)), join(at(i + 2 * side), at(i + 3 * side))));
      }
      for (; i + side <= count; i += side) lanes = join(lanes, at(i));
      total = Product ? eigen::predux_mul(lanes) : eigen::predux(lanes);
    }
    for (const Index end = i + count % side; i < end; ++i) total = join(total, from[i]);
    return total;
  }

  /// Takes a few rows at a time, for the processor prefetches only so many.
  [[gnu::flatten]] static void of_columns(T* to, const T* from, Index count, Index step, Index width) {
    for (Index row = 0; row < count; row += fold) {
      const Index end = std::min(row + fold, count);
      Index column = 0;
      const auto in_registers = [&]<class V, int N>() {
        constexpr Index size = eigen::unpacket_traits<V>::size;
        for (; column + N * size <= width; column += N * size) {
          V totals[N];
          for (int k = 0; k < N; ++k)
            totals[k] = row == 0 ? eigen::pset1<V>(neutral) : eigen::ploadu<V>(to + column + k * size);
          for (Index i = row; i < end; ++i) {
            for (int k = 0; k < N; ++k)
              totals[k] = join(totals[k], eigen::ploadu<V>(from + i * step + column + k * size));
          }
          for (int k = 0; k < N; ++k) eigen::pstoreu(to + column + k * size, totals[k]);
        }
      };
      in_registers.template operator()<Packet, 4>();
      in_registers.template operator()<Packet, 1>();
      in_registers.template operator()<T, 1>();
    }
  }

  /// Reads `fold` rows as one, which fills whole packets.
  static void of_narrow_columns(T* to, const T* from, Index count, Index width) {
    T folded[2 * fold * narrow];
    const Index rest = count % fold;
    of_columns(folded, from, count / fold, fold * width, fold * width);
    std::copy_n(from + (count - rest) * width, rest * width, folded + fold * width);
    of_columns(to, folded, fold + rest, width, width);
  }
};

/// Reduces one run of neighbouring axes after another, in x's order in memory, so that nothing is transposed first.
template <bool Product = false>
void reduce_into(const Buffer& y, const Tensor& x, const Reduction& reduction) {
  if (x.numel() == 0) return fill(y, Product ? 1 : 0);
  Tensor terms = x.dtype() == y.dtype() && (x.is_dense() || is_permuted(x)) ? x : x.copy(y.options());
  const Tensor kept = y.reshaped(reduction.result(true));
  const JointLayout<2> layout(std::array<const Tensor*, 2>{&terms, &kept});
  const Shape& steps = layout.strides[1];  // 0 along the reduced axes

  Shape shape, strides;  // of y, in that order
  for (int axis = 0; axis < steps.rank(); ++axis) {
    if (steps[axis] != 0) shape.push_back(layout.shape[axis]), strides.push_back(steps[axis]);
  }
  const bool in_order = strides == dense_strides(shape);
  Index outer = 1;
  for (int axis = 0; axis < steps.rank(); ++axis) {
    const Index length = layout.shape[axis], inner = layout.shape.slice(axis + 1, steps.rank()).numel();
    if (steps[axis] != 0) {
      outer *= length;
      continue;
    }
    const Tensor fewer = in_order && outer * inner == y.numel() ? Tensor(y) : empty({outer, inner}, y.options());
    with_type<double, float, std::int64_t>(y.dtype(), [&]<class T>() {
      using Ring = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;  // integers wrap round
      Cascade<Product, Ring>::run(static_cast<Ring*>(fewer.address()), static_cast<const Ring*>(terms.address()), outer,
                                  length, inner);
    });
    terms = fewer;
  }
  if (!terms.is(y)) backend(Device::cpu).copy(y.view(shape, strides), terms.view(shape, dense_strides(shape)));
}

/// Where output `i` finds its element `position` in [outer, length, inner].
Index offset_of(const Reduction& r, Index i, Index position) {
  return (i / r.inner * r.length + position) * r.inner + i % r.inner;
}

}  // namespace

void Sum::cpu() { reduce_into(y, x, Reduction(x.shape(), axes)); }

void SumTo::cpu() { reduce_into(y, x, Reduction::onto(x.shape(), shape)); }

void Mean::cpu() {
  const Reduction reduction(x.shape(), axes);
  reduce_into(y, x, reduction);
  cpu::with_real(y.dtype(), [&]<class T>() { cpu::rows_of<T>(y) /= static_cast<T>(reduction.length); });
}

void Prod::cpu() { reduce_into<true>(y, x, Reduction(x.shape(), axes)); }

// An element's slope is the product of those before it, times that of those after it.
void Prod::cpu_vjp() {
  const Reduction r(x.shape(), axes);
  const Tensor factors = r.arranged(x).dense(), arranged = r.arranged(x.grad);
  const Buffer dx = arranged.dense();
  cpu::with_real(dx.dtype(), [&]<class T>() {
    const T *from = factors.data<T>(), *cotangents = y.grad.data<T>();
    T* to = dx.data<T>();
    cpu::parallel_for(y.numel(), cpu::row_grain(r.length), [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const Index first = offset_of(r, i, 0), last = offset_of(r, i, r.length - 1);
        T before = 1, after = cotangents[i];
        for (Index at = first; at <= last; at += r.inner) to[at] = std::exchange(before, before * from[at]);
        for (Index at = last; at >= first; at -= r.inner) to[at] *= std::exchange(after, after * from[at]);
      }
    });
  });
  if (!dx.is(arranged)) assign(arranged, dx);
}

template <bool Greatest>
void Extremum<Greatest>::cpu() {
  const Reduction r(x.shape(), axes);
  const Tensor dense = r.arranged(x).dense();
  with_type<double, float, std::int64_t, std::int32_t, std::uint8_t, bool>(x.dtype(), [&]<class T>() {
    const T* values = dense.data<T>();
    T* extremes = y.data<T>();
    Index* chosen = index.data<Index>();
    cpu::parallel_for(y.numel(), cpu::row_grain(r.length), [&](Index begin, Index end) {
      for (Index i = begin; i < end; ++i) {
        const T* line = values + offset_of(r, i, 0);
        if (!index.given()) {
          Index best = 0;
          for (Index j = 1; j < r.length && !std::isnan(line[best * r.inner]); ++j) {
            const T value = line[j * r.inner], leader = line[best * r.inner];
            if (!(Greatest ? value <= leader : value >= leader)) best = j;
          }
          chosen[i] = best;
        }
        require(chosen[i] >= 0 && chosen[i] < r.length, "index holds ", chosen[i], ", outside [0, ", r.length, ")");
        extremes[i] = line[chosen[i] * r.inner];
      }
    });
  });
}

template <bool Greatest>
void Extremum<Greatest>::cpu_vjp() {
  const Reduction r(x.shape(), axes);
  const Tensor arranged = r.arranged(x.grad);
  const Buffer dx = arranged.dense();
  cpu::with_real(dx.dtype(), [&]<class T>() {
    for (Index i = 0; i < y.numel(); ++i) dx.data<T>()[offset_of(r, i, index.data<Index>()[i])] = y.grad.data<T>()[i];
  });
  if (!dx.is(arranged)) assign(arranged, dx);
}

template void Extremum<true>::cpu();
template void Extremum<false>::cpu();
template void Extremum<true>::cpu_vjp();
template void Extremum<false>::cpu_vjp();

}  // namespace pb::ops
