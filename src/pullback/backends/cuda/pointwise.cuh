// The GPU kernels of pointwise ops. A .cu file that includes this and the op's header compiles them with
//   template struct pb::Pointwise<Op>;
//
// They are instances of `map`. One pass computes the output, or all the gradients that are wanted.
#pragma once

#include <pullback/ops/detail/pointwise_fields.h>

#include <pullback/backends/cuda/map.cuh>

namespace pb {
namespace cuda {

/// A step of an op's formulas as a kernel's argument. They read the op's attributes, and none of its tensors.
template <class Step, class Op>
struct Formula {
  explicit Formula(const Op& op) { std::memcpy(bytes, static_cast<const void*>(&op), sizeof(Op)); }

  template <class T, class... Rest>
  __device__ auto operator()(T first, Rest... rest) const {
    using V = formula::Scalar<T>;
    const auto values = Step::apply(*reinterpret_cast<const Op*>(bytes), V(first), V(rest)...);
    std::array<T, Step::results> results;
#pragma unroll
    for (std::size_t k = 0; k < Step::results; ++k) results[k] = values[k].lanes[0];
    return results;
  }

  alignas(Op) unsigned char bytes[sizeof(Op)];
};

template <class Step, class Op, std::size_t To, std::size_t From>
void run_formula(Stream stream, const Op& op, const pointwise::Operands<To, From>& operands) {
  // Unless it is told the fewest blocks to fit, ptxas spills the registers of a long VJP to fit more.
  constexpr int fewest_blocks = std::is_same_v<Step, formula::Forward> ? 0 : ceil_div(8, From);
  pointwise::with_element<Step, Op, float, BFloat16>(operands.like.dtype(), [&]<class T>() {
    const auto absent = convert<Computed<T>>(op.absent());
    const auto run = [&](const auto*... from) {
      mapping::map_several<T, fewest_blocks>(stream, operands.to, Formula<Step, Op>(op), Source<T>{*from, absent}...);
    };
    std::apply(run, operands.from);
  });
}

}  // namespace cuda

template <class Op, bool HasSlopes>
void Pointwise<Op, HasSlopes>::cuda(Stream stream) {
  Op& op = static_cast<Op&>(*this);
  cuda::run_formula<formula::Forward>(stream, op, pointwise::forward_operands(op));
}

template <class Op, bool HasSlopes>
void Pointwise<Op, HasSlopes>::slopes_on_cuda(Stream stream) {
  if constexpr (HasSlopes) {
    Op& op = static_cast<Op&>(*this);
    pointwise::run_vjp(op, [&](const auto& operands) { cuda::run_formula<pointwise::Vjp<Op>>(stream, op, operands); });
  }
}

}  // namespace pb
