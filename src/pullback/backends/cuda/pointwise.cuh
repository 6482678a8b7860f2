// The GPU kernels of pointwise ops. A .cu file that includes this and the op's header compiles them with
//   template struct pb::Pointwise<Op>;
//
// The layout is that of `map`. One pass computes the output, or all the gradients that are wanted.
#pragma once

#include <pullback/ops/detail/formula.h>
#include <pullback/ops/detail/pointwise_fields.h>

#include <pullback/backends/cuda/map.cuh>

namespace pb {
namespace cuda {
namespace mapping {

/// An op as a kernel's argument. Its formulas read its attributes, and none of its tensors.
template <class Op>
struct OpBytes {
  alignas(Op) unsigned char bytes[sizeof(Op)];
};

template <class T, std::size_t To, std::size_t From>
struct FormulaPlan {
  Extents extents;
  Operand<T> to[To], from[From];
  bool all_packed;  // of `from`
};

/// Unless it is told the fewest blocks to fit, ptxas spills the registers of a long VJP to fit more.
template <int N, class Step, class Op, class T, std::size_t... K>
__global__ void __launch_bounds__(256, std::is_same_v<Step, formula::Forward> ? 0 : ceil_div(8, sizeof...(K)))
    formula_kernel(const __grid_constant__ OpBytes<Op> op,
                   const __grid_constant__ FormulaPlan<T, Step::results, sizeof...(K)> plan) {
  if (thread_index() >= plan.extents.packs) return;
  const Place place = place_of<N>(thread_index(), plan.extents);

  // With no branch between them, the loads of all the operands are in flight together.
  const T* const from[] = {place.in(plan.from[K], plan.extents)...};
  Values<T, N> loaded[sizeof...(K)];
  if (sizeof...(K) > 1 && plan.all_packed && place.count == N) {
    const Pack<T, N> packs[] = {Pack<T, N>::load(from[K])...};
#pragma unroll
    for (int i = 0; i < N; ++i) ((loaded[K].items[i] = packs[K][i]), ...);
  } else {
    ((loaded[K] = load<N>(plan.from[K], from[K], place)), ...);
  }

  using V = formula::Scalar<Computed<T>>;
  std::array<V, Step::results> results[N];
#pragma unroll
  for (int i = 0; i < N; ++i)
    results[i] = Step::apply(*reinterpret_cast<const Op*>(op.bytes), V(loaded[K].items[i])...);
  const Index at = place.row * plan.extents.sizes[0] + place.column;  // the results are dense
#pragma unroll
  for (std::size_t k = 0; k < Step::results; ++k) {
    if (Step::results > 1 && plan.to[k].data == nullptr) continue;
    store(plan.to[k], plan.to[k].data + at, place, make_pack<T, N>([&](int i) { return results[i][k].lanes[0]; }));
  }
}

/// Not inlined, so that all ops with as many tensors share one copy.
template <int N, class T, std::size_t To, std::size_t From>
[[gnu::noinline]] FormulaPlan<T, To, From> formula_plan(const pointwise::Operands<To, From>& operands) {
  std::array<const Tensor*, From + 1> tensors{};
  tensors[0] = *std::ranges::find_if(operands.to, &Tensor::defined);  // the results all have its strides
  std::ranges::copy(operands.from, tensors.begin() + 1);
  const JointLayout<From + 1> layout(tensors);
  FormulaPlan<T, To, From> plan{extents_of<N>(layout.shape)};
  for (std::size_t k = 0; k < To; ++k) plan.to[k] = operand_of<N, T>(*operands.to[k], {}, layout.strides[0]);
  for (std::size_t k = 0; k < From; ++k) {
    plan.from[k] = operand_of<N, T>(*operands.from[k], convert<Computed<T>>(operands.absent), layout.strides[k + 1]);
  }
  plan.all_packed = std::ranges::all_of(plan.from, &Operand<T>::packed);
  return plan;
}

template <class Step, class T, class Op, std::size_t To, std::size_t... K>
void launch_formula(Stream stream, const Op& op, const pointwise::Operands<To, sizeof...(K)>& operands,
                    std::index_sequence<K...> /*sources*/) {
  constexpr int width = sizeof(T) <= 2 ? 8 : 4;
  const auto plan = formula_plan<width, T>(operands);
  OpBytes<Op> copy;
  std::memcpy(copy.bytes, static_cast<const void*>(&op), sizeof(Op));
  launch(formula_kernel<width, Step, Op, T, K...>, per_item(plan.extents.packs), stream, copy, plan);
}

}  // namespace mapping

/// Runs `Step` of the op's formulas in the one of `Types` that the operands have.
template <class Step, class... Types, class Op, std::size_t To, std::size_t From>
void run_formula(Stream stream, const Op& op, const pointwise::Operands<To, From>& operands) {
  if (operands.like.numel() == 0 || std::ranges::none_of(operands.to, &Tensor::defined)) return;
  with_type<Types...>(operands.like.dtype(), [&]<class T>() {
    mapping::launch_formula<Step, T>(stream, op, operands, std::make_index_sequence<From>());
  });
}

}  // namespace cuda

template <class Op, bool HasSlopes>
void Pointwise<Op, HasSlopes>::cuda(Stream stream) {
  Op& op = static_cast<Op&>(*this);
  const auto operands = pointwise::forward_operands(op);
  if constexpr (pointwise::count_of<pointwise::Fields::integer_inputs, Op> > 0) {
    cuda::run_formula<formula::Forward, float, BFloat16, std::int64_t, std::int32_t>(stream, op, operands);
  } else {
    cuda::run_formula<formula::Forward, float, BFloat16>(stream, op, operands);
  }
}

template <class Op, bool HasSlopes>
void Pointwise<Op, HasSlopes>::slopes_on_cuda(Stream stream) {
  if constexpr (HasSlopes) {
    Op& op = static_cast<Op&>(*this);
    using Step = formula::Backward<pointwise::count_of<pointwise::Fields::differentiable_inputs, Op>>;
    pointwise::run_vjp(op,
                       [&](const auto& operands) { cuda::run_formula<Step, float, BFloat16>(stream, op, operands); });
  }
}

}  // namespace pb
