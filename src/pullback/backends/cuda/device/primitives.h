// The kernels behind the device interface. Their contracts are those of `Backend`.
#pragma once

#include <pullback/core/tensor.h>

namespace pb::cuda {

void copy(Stream stream, const Tensor& to, const Tensor& from);
/// The same copy, if it transposes bf16 matrices. Returns whether it does.
bool try_transpose(Stream stream, const Tensor& to, const Tensor& from);
void fill(Stream stream, const Tensor& to, double value);
void add(Stream stream, const Buffer& to, std::span<const Tensor> terms);

}  // namespace pb::cuda
