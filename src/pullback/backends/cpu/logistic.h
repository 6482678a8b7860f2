// The sigmoid of an Eigen array.
#pragma once

#include <pullback/backends/cpu/eigen.h>

namespace pb::cpu {

/// An expression that refers to `z`. Take 1 - logistic(z) as logistic(-z), which keeps its relative accuracy.
template <class Values>
auto logistic(const Values& z) {
  return (1 + (-z).exp()).inverse();
}

}  // namespace pb::cpu
