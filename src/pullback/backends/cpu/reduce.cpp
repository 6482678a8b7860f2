#include <pullback/backends/cpu/eigen.h>
#include <pullback/ops/statistics.h>

namespace pb::ops {
namespace {

using cpu::RowArray;

/// Sums, or multiplies, short pieces of the middle axis, then their results in the same way. The pieces are the
/// threads' tasks, and a sum's rounding error grows with the number of levels, not with the length.
template <bool Product, class T>
void cascade(T* y, const T* x, Index outer, Index length, Index inner) {
  constexpr Index strip = 2048;
  const Index piece = inner == 1 ? 2048 : 64;
  const Index pieces = std::max<Index>(ceil_div(length, piece), 1), strips = ceil_div(inner, strip);
  std::vector<T> partial(pieces > 1 ? outer * pieces * inner : 0);
  T* results = pieces > 1 ? partial.data() : y;
  const Index grain = cpu::row_grain(std::min(length, piece) * std::min(inner, strip));
  cpu::parallel_for(outer * pieces * strips, grain, [&](Index begin, Index end) {
    for (Index task = begin; task < end; ++task) {
      const Index row = task / strips, column = task % strips * strip, width = std::min(strip, inner - column);
      const Index first = row % pieces * piece, count = std::min(piece, length - first);
      const T* from = x + (row / pieces * length + first) * inner + column;
      if (inner == 1) {
        const Eigen::Map<const RowArray<T>> terms(from, count);
        results[row] = Product ? terms.prod() : terms.sum();
        continue;
      }
      Eigen::Map<RowArray<T>> total(results + row * inner + column, width);
      total.setConstant(Product ? 1 : 0);
      for (Index i = 0; i < count; ++i) {
        const Eigen::Map<const RowArray<T>> terms(from + i * inner, width);
        Product ? total *= terms : total += terms;
      }
    }
  });
  if (pieces > 1) cascade<Product>(y, results, outer, pieces, inner);
}

template <bool Product = false>
void reduce_into(const Buffer& y, const Tensor& x, const Reduction& reduction) {
  const Tensor terms = reduction.arranged(x);
  const Tensor dense = terms.dtype() == y.dtype() ? terms.dense() : terms.copy(y.options());
  with_type<double, float, std::int64_t>(y.dtype(), [&]<class T>() {
    using Ring = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;  // integers wrap round
    cascade<Product>(static_cast<Ring*>(y.address()), static_cast<const Ring*>(dense.address()), reduction.outer,
                     reduction.length, reduction.inner);
  });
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
