// One kernel for all elementwise work, over any strides and broadcasts.
//
// A thread takes a few neighbours along the innermost axis. Each operand moves as one pack where its layout allows,
// and element by element otherwise; the choice is the same for the whole grid, so it costs a uniform branch and no
// further instantiation. After coalescing, dense tensors have one axis and need no division.
#pragma once

#include <pullback/backends/joint_layout.h>

#include <pullback/backends/cuda/launch.cuh>
#include <pullback/backends/cuda/pack.cuh>

#include <tuple>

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

/// The elements that a thread takes.
template <class Out>
inline constexpr int width = sizeof(Out) <= 2 ? 8 : 4;

struct Operand {
  void* data;
  std::uint64_t constant;  // the bytes of a `Computed<T>`
  bool packed;
  Index strides[max_rank];  // the innermost first, as in `Plan`
};

/// The results share one layout, and one that has no data is not wanted.
template <std::size_t To, std::size_t From>
struct Plan {
  int rank;
  bool all_packed;  // of `from`
  Index sizes[max_rank];
  Index packs_in_row, packs;
  std::array<Operand, To> to;
  std::array<Operand, From> from;
};

template <class T, int N>
struct Values {
  Computed<T> items[N];
};

template <class T, int N>
__device__ Values<T, N> load_pack(const Operand& operand, Index offset) {
  const auto pack = Pack<T, N>::load(static_cast<const T*>(operand.data) + offset);
  Values<T, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i) values.items[i] = pack[i];
  return values;
}

template <class T, int N>
__device__ Values<T, N> load(const Operand& operand, Index offset, int count) {
  if (operand.packed && count == N) return load_pack<T, N>(operand, offset);
  const T* from = static_cast<const T*>(operand.data) + offset;
  Computed<T> constant;
  memcpy(&constant, &operand.constant, sizeof(constant));
  Values<T, N> values;
#pragma unroll
  for (int i = 0; i < N; ++i, from += operand.strides[0])
    values.items[i] = operand.data != nullptr && i < count ? Computed<T>(*from) : constant;
  return values;
}

template <class T, int N>
__device__ void store(const Operand& operand, Index offset, int count, const Pack<T, N>& results) {
  T* to = static_cast<T*>(operand.data) + offset;
  if (operand.packed && count == N) return store_whole(to, results);
#pragma unroll
  for (int i = 0; i < N; ++i, to += operand.strides[0]) {
    if (i < count) *to = convert<T>(results[i]);
  }
}

template <class Out, class... In, class F, std::size_t To, std::size_t... K>
__device__ void map_pack(const F& f, const Plan<To, sizeof...(K)>& plan, std::index_sequence<K...> /*sources*/) {
  constexpr int N = width<Out>;
  const Index row = plan.rank > 1 ? thread_index() / plan.packs_in_row : 0;
  const Index column = (thread_index() - row * plan.packs_in_row) * N;
  const int count = static_cast<int>(std::min(plan.sizes[0] - column, Index{N}));

  // Those of the sources, and then that of the results.
  Index offsets[] = {column * plan.from[K].strides[0]..., column * plan.to[0].strides[0]};
  const auto advance = [&](int axis, Index position) {
    ((offsets[K] += position * plan.from[K].strides[axis]), ...);
    offsets[sizeof...(K)] += position * plan.to[0].strides[axis];
  };
  Index rest = row;
#pragma unroll 1
  for (int axis = 1; axis < plan.rank - 1; rest /= plan.sizes[axis++]) advance(axis, rest % plan.sizes[axis]);
  advance(plan.rank - 1, rest);

  // With no branch between them, the loads of all the operands are in flight together.
  [[maybe_unused]] std::tuple<Values<In, N>...> loaded;
  if (sizeof...(K) > 1 && plan.all_packed && count == N) {
    ((std::get<K>(loaded) = load_pack<In, N>(plan.from[K], offsets[K])), ...);
  } else {
    ((std::get<K>(loaded) = load<In, N>(plan.from[K], offsets[K], count)), ...);
  }
  const auto results_at = [&]([[maybe_unused]] int i) { return std::array{f(std::get<K>(loaded).items[i]...)}; };
  decltype(results_at(0)) results[N];
#pragma unroll
  for (int i = 0; i < N; ++i) results[i] = results_at(i);
#pragma unroll
  for (std::size_t k = 0; k < To; ++k) {
    if (To > 1 && plan.to[k].data == nullptr) continue;
    store(plan.to[k], offsets[sizeof...(K)], count, make_pack<Out, N>([&](int i) { return results[i][k]; }));
  }
}

template <int FewestBlocks, std::size_t To, class F, class Out, class... In>
__global__ void __launch_bounds__(256, FewestBlocks)
    map_kernel(const __grid_constant__ F f, const __grid_constant__ Plan<To, sizeof...(In)> plan) {
  if (thread_index() < plan.packs) map_pack<Out, In...>(f, plan, std::index_sequence_for<In...>{});
}

template <int N, class T>
Operand operand_of(const Source<T>& source, const Shape& strides) {
  constexpr Index alignment = alignof(Pack<T, N>);
  Operand operand{const_cast<T*>(source.tensor.template data<T>())};
  std::memcpy(&operand.constant, &source.constant, sizeof(source.constant));
  operand.packed =
      source.tensor.defined() && strides[-1] == 1 && reinterpret_cast<std::uintptr_t>(operand.data) % alignment == 0;
  for (int axis = 0; axis < strides.rank(); ++axis) {
    operand.strides[axis] = strides[-1 - axis];
    operand.packed &= axis == 0 || operand.strides[axis] * Index{sizeof(T)} % alignment == 0;
  }
  return operand;
}

/// Not inlined, so that all functions of the same types share one copy.
template <class Out, std::size_t To, class... In>
[[gnu::noinline]] Plan<To, sizeof...(In)> plan_of(const std::array<const Tensor*, To>& to, const Source<In>&... from) {
  constexpr int N = width<Out>;
  Plan<To, sizeof...(In)> plan{};
  const auto wanted = std::ranges::find_if(to, &Tensor::defined);
  if (wanted == to.end() || (*wanted)->numel() == 0) return plan;
  const JointLayout<sizeof...(In) + 1> layout(std::array<const Tensor*, sizeof...(In) + 1>{*wanted, &from.tensor...});
  plan.rank = layout.shape.rank();
  std::reverse_copy(layout.shape.begin(), layout.shape.end(), plan.sizes);
  plan.packs_in_row = ceil_div(plan.sizes[0], N);
  plan.packs = layout.shape.numel() / plan.sizes[0] * plan.packs_in_row;
  for (std::size_t k = 0; k < To; ++k) plan.to[k] = operand_of<N>(Source<Out>{*to[k]}, layout.strides[0]);
  [[maybe_unused]] auto strides = layout.strides.begin();
  plan.from = {operand_of<N>(from, *++strides)...};
  plan.all_packed = std::ranges::all_of(plan.from, &Operand::packed);
  return plan;
}

/// `map` for an `f` that returns a std::array, with a value for each of `to`. `FewestBlocks` is a launch bound, or 0.
template <class Out, int FewestBlocks, std::size_t To, class F, class... In>
void map_several(Stream stream, const std::array<const Tensor*, To>& to, const F& f, const Source<In>&... from) {
  const auto plan = plan_of<Out>(to, from...);
  launch(map_kernel<FewestBlocks, To, F, Out, In...>, per_item(plan.packs), stream, f, plan);
}

}  // namespace mapping

/// out = f(sources...), element by element. `f` is a struct with a `__device__` call operator.
template <class Out, class F, class... In>
void map(Stream stream, const Tensor& out, F f, const Source<In>&... sources) {
  mapping::map_several<Out, 0>(stream, std::array{&out}, f, sources...);
}

/// Calls `f.operator()<T>()` with the element type of any dtype that the GPU has.
template <class F>
void with_element(DType dtype, const F& f) {
  with_type<float, BFloat16, std::int64_t, std::int32_t, std::uint8_t, bool>(dtype, f);
}

}  // namespace pb::cuda
