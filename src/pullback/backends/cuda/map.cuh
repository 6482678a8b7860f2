// One kernel for all elementwise work, over any strides and broadcasts.
//
// A thread takes a few neighbours along the innermost axis. Each operand moves as one pack where its layout allows,
// and element by element otherwise; the choice is the same for the whole grid, so it costs a uniform branch and no
// further instantiation. After coalescing, dense tensors have one axis and need no division.
#pragma once

#include <pullback/backends/joint_layout.h>

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

namespace pb::cuda {

/// The type that a function sees for elements of T.
template <class T>
using Computed = std::conditional_t<std::is_same_v<T, BFloat16>, float, T>;

/// An operand of `map`: a tensor that broadcasts to the output or, if that is undefined, a constant.
template <class T>
struct Source {
  const Tensor& tensor;
  Computed<T> constant{};
};

namespace mapping {

struct Extents {
  int rank;
  Index sizes[max_rank];
  Index packs_in_row, packs;
};

template <class T>
struct Operand {
  T* data;
  Computed<T> constant;
  bool packed;
  Index strides[max_rank];  // the innermost first, as in `Extents`
};

template <class T, int N>
struct Values {
  Computed<T> items[N];
};

/// Where a thread's elements are.
struct Place {
  Index row, column;
  int count;

  template <class T>
  __device__ T* in(const Operand<T>& operand, const Extents& extents) const {
    Index offset = column * operand.strides[0], rest = row;
#pragma unroll 1
    for (int axis = 1; axis < extents.rank - 1; ++axis) {
      offset += rest % extents.sizes[axis] * operand.strides[axis];
      rest /= extents.sizes[axis];
    }
    return operand.data + offset + rest * operand.strides[extents.rank - 1];
  }
};

template <int N>
__device__ Place place_of(Index pack, const Extents& extents) {
  Place place{extents.rank > 1 ? pack / extents.packs_in_row : 0};
  place.column = (pack - place.row * extents.packs_in_row) * N;
  place.count = static_cast<int>(std::min(extents.sizes[0] - place.column, Index{N}));
  return place;
}

template <int N, class T>
__device__ Values<T, N> load(const Operand<T>& operand, const T* from, Place place) {
  Values<T, N> values;
  if (operand.packed && place.count == N) {
    const auto pack = Pack<T, N>::load(from);
#pragma unroll
    for (int i = 0; i < N; ++i) values.items[i] = pack[i];
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      values.items[i] =
          operand.data != nullptr && i < place.count ? Computed<T>(from[i * operand.strides[0]]) : operand.constant;
    }
  }
  return values;
}

template <int N, class T>
__device__ void store(const Operand<T>& operand, T* to, Place place, const Pack<T, N>& results) {
  if (operand.packed && place.count == N) return store_whole(to, results);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (i < place.count) to[i * operand.strides[0]] = convert<T>(results[i]);
  }
}

/// A list of operands. `apply` loads each, then packs `f` of their values.
template <class... In>
struct Inputs {
  template <class Out, int N, class F, class... Loaded>
  __device__ Pack<Out, N> apply(const F& f, const Extents& /*extents*/, Place /*place*/,
                                const Loaded&... loaded) const {
    return make_pack<Out, N>([&](int i) { return f(loaded.items[i]...); });
  }
};

template <class First, class... Rest>
struct Inputs<First, Rest...> {
  Inputs(const Operand<First>& first, const Operand<Rest>&... rest) : first(first), rest{rest...} {}

  template <class Out, int N, class F, class... Loaded>
  __device__ Pack<Out, N> apply(const F& f, const Extents& extents, Place place, const Loaded&... loaded) const {
    return rest.template apply<Out, N>(f, extents, place, loaded..., load<N>(first, place.in(first, extents), place));
  }

  Operand<First> first;
  Inputs<Rest...> rest;
};

template <int N, class F, class Out, class In>
__global__ void __launch_bounds__(256)
    map_kernel(F f, const __grid_constant__ Extents extents, const __grid_constant__ Operand<Out> out,
               const __grid_constant__ In in) {
  const Index pack = thread_index();
  if (pack >= extents.packs) return;
  const Place place = place_of<N>(pack, extents);
  const Pack<Out, N> results = in.template apply<Out, N>(f, extents, place);
  store(out, place.in(out, extents), place, results);
}

template <int N>
Extents extents_of(const Shape& shape) {
  Extents extents{shape.rank()};
  std::reverse_copy(shape.begin(), shape.end(), extents.sizes);
  extents.packs_in_row = ceil_div(extents.sizes[0], N);
  extents.packs = shape.numel() / extents.sizes[0] * extents.packs_in_row;
  return extents;
}

template <int N, class T>
Operand<T> operand_of(const Tensor& tensor, Computed<T> constant, const Shape& strides) {
  constexpr Index alignment = alignof(Pack<T, N>);
  Operand<T> operand{const_cast<T*>(tensor.data<T>()), constant};
  operand.packed =
      tensor.defined() && strides[-1] == 1 && reinterpret_cast<std::uintptr_t>(operand.data) % alignment == 0;
  for (int axis = 0; axis < strides.rank(); ++axis) {
    operand.strides[axis] = strides[-1 - axis];
    operand.packed &= axis == 0 || operand.strides[axis] * Index{sizeof(T)} % alignment == 0;
  }
  return operand;
}

template <class Out, class In>
struct Plan {
  Extents extents;
  Operand<Out> out;
  In in;
};

/// Not inlined, so that all functions of the same types share one copy.
template <int N, class Out, std::size_t... I, class... In>
[[gnu::noinline]] Plan<Out, Inputs<In...>> plan_of(const Tensor& out, std::index_sequence<I...> /*operands*/,
                                                   const Source<In>&... sources) {
  const JointLayout<sizeof...(In) + 1> layout(std::array<const Tensor*, sizeof...(In) + 1>{&out, &sources.tensor...});
  return {extents_of<N>(layout.shape),
          operand_of<N, Out>(out, {}, layout.strides[0]),
          {operand_of<N, In>(sources.tensor, sources.constant, layout.strides[I + 1])...}};
}

}  // namespace mapping

/// out = f(sources...), element by element. `f` is a struct with a `__device__` call operator.
template <class Out, class F, class... In>
void map(Stream stream, const Tensor& out, F f, const Source<In>&... sources) {
  constexpr int width = sizeof(Out) <= 2 ? 8 : 4;
  if (out.numel() == 0) return;
  const auto plan = mapping::plan_of<width, Out>(out, std::index_sequence_for<In...>{}, sources...);
  launch(mapping::map_kernel<width, F, Out, mapping::Inputs<In...>>, per_item(plan.extents.packs), stream, f,
         plan.extents, plan.out, plan.in);
}

/// Calls `f.operator()<T>()` with the element type of any dtype that the GPU has.
template <class F>
void with_element(DType dtype, const F& f) {
  with_type<float, BFloat16, std::int64_t, std::int32_t, std::uint8_t, bool>(dtype, f);
}

}  // namespace pb::cuda
