// Dense tensors as Eigen arrays.
#pragma once

#include <pullback/backends/cpu/parallel.h>
#include <pullback/core/tensor.h>

// Eigen aligns and frees memory according to the instruction set. In a namespace of their own, our copies of its inline
// functions cannot be exchanged by the linker for those of a host that is compiled with other flags.
#define Eigen pb_eigen
#include <Eigen/Core>

namespace pb::cpu {

template <class T>
using Array = Eigen::Array<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
template <class T>
using RowArray = Eigen::Array<T, 1, Eigen::Dynamic>;
template <class T>
using Matrix = Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

/// Calls `f.operator()<T>()` with double or float: all that a `native_fp32` kernel can be given.
template <class F>
void with_real(DType dtype, const F& f) {
  with_type<double, float>(dtype, f);
}

/// A dense field or buffer as rows() x cols(). It is writable if `tensor.data()` is.
template <class T, class TensorLike>
auto rows_of(const TensorLike& tensor) {
  auto* data = tensor.template data<T>();
  constexpr bool read_only = std::is_const_v<std::remove_pointer_t<decltype(data)>>;
  return Eigen::Map<std::conditional_t<read_only, const Array<T>, Array<T>>>(data, tensor.rows(), tensor.cols());
}

}  // namespace pb::cpu
