// Walking several tensors together.
#pragma once

#include <pullback/core/tensor.h>

namespace pb {

/// The operands' strides over the first one's shape, in its order in memory and on as few axes as possible. Each
/// operand must broadcast to that shape. An undefined one stands for a constant, with strides of 0.
template <std::size_t MostOperands>
struct JointLayout {
  explicit JointLayout(std::span<const Tensor* const> operands) : count(operands.size()) {
    const Index numel = operands[0]->numel();
    if (std::ranges::all_of(operands,
                            [&](const Tensor* t) { return t->defined() && t->is_dense() && t->numel() == numel; })) {
      shape.push_back(numel);
      for (Shape& steps : strides) steps.push_back(1);
      return;
    }
    shape = operands[0]->shape();
    for (std::size_t k = 0; k < operands.size(); ++k) {
      const Tensor& operand = *operands[k];
      const int rank = operand.defined() ? operand.rank() : 0;
      Shape& steps = strides.at(k) = shape;
      for (int axis = -shape.rank(); axis < 0; ++axis) {
        steps[axis] = axis >= -rank && operand.shape()[axis] != 1 ? operand.strides()[axis] : 0;
      }
    }
    for (int i = 1; i < shape.rank() && !operands[0]->is_dense(); ++i) {
      for (int j = i; j > 0 && strides[0][j - 1] < strides[0][j]; --j) {
        std::swap(shape[j - 1], shape[j]);
        for (std::size_t k = 0; k < count; ++k) std::swap(strides[k][j - 1], strides[k][j]);
      }
    }
    coalesce(shape, {strides.data(), operands.size()});
  }

  std::size_t count;
  Shape shape;
  std::array<Shape, MostOperands> strides;
};

}  // namespace pb
