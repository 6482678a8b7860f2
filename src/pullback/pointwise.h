// Defining a pointwise op from one formula: see `Pointwise`, and docs/writing-an-op.md.
#pragma once

#include <pullback/ops/pointwise.h>

// nvcc compiles only the GPU's kernels. The other members are never inlined, so that its objects can link to them.
#ifndef __CUDACC__

#include <pullback/backends/cpu/pointwise.h>
#include <pullback/ops/detail/expression.h>

namespace pb {
namespace pointwise {

/// The results of a step of the op's formulas, computed by ops.
template <class Step, class Op, class... Tensors>
auto run_as_ops(const Op& op, TensorOptions options, const Tensors&... tensors) {
  return Step::apply(op, formula::Expression::of(tensors, op.absent(), options)...);
}

}  // namespace pointwise

template <class Op, bool HasSlopes>
[[gnu::noinline]] void Pointwise<Op, HasSlopes>::shapes(Dims& d) const {
  Op& op = const_cast<Op&>(static_cast<const Op&>(*this));
  d.axes("S") = pointwise::broadcast(pointwise::fields_of<pointwise::Fields::inputs>(op));
}

template <class Op, bool HasSlopes>
[[gnu::noinline]] void Pointwise<Op, HasSlopes>::value_as_ops() {
  Op& op = static_cast<Op&>(*this);
  const Tensor& output = pointwise::output_of(op);
  const auto value = [&](auto*... in) { return pointwise::run_as_ops<formula::Forward>(op, output.options(), *in...); };
  assign(output, std::apply(value, pointwise::fields_of<pointwise::Fields::inputs>(op))[0].tensor(output.options()));
}

template <class Op, bool HasSlopes>
[[gnu::noinline]] void Pointwise<Op, HasSlopes>::slopes_as_ops() {
  if constexpr (HasSlopes) {
    Op& op = static_cast<Op&>(*this);
    const Tensor& cotangent = pointwise::output_of(op).grad;
    const auto pull_back = [&](auto*... kept) {
      return pointwise::run_as_ops<pointwise::Vjp<Op>>(op, cotangent.options(), cotangent, *kept...);
    };
    const auto gradients = std::apply(pull_back, pointwise::fields_of<pointwise::Fields::saved>(op));
    auto gradient = gradients.begin();
    for (Field* input : pointwise::fields_of<pointwise::Fields::differentiable_inputs>(op)) {
      if (input->wants_grad()) pointwise::set_gradient(*input, gradient->tensor(cotangent.options()));
      ++gradient;
    }
  }
}

template <class Op, bool HasSlopes>
[[gnu::noinline]] void Pointwise<Op, HasSlopes>::samples(Samples& s) {
  pointwise::add_samples(s, op_def<Op>());
}

}  // namespace pb

#endif
