// Dropout of the adapters' inputs. Drawing a mask costs more than a pass over its matrix, so it is drawn once, as bits,
// and LoRA's kernels apply those.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/tensor.h>

namespace pb::cuda {

/// Sets bit i of the int32 vector `mask` if the op `dropout` would keep element i, with this key. In fp32, p > 0.
void draw_mask(Stream stream, const Buffer& mask, const Tensor& key, double p);

struct MaskedGemm {
  Tensor left, right, mask;  ///< [M, R], [R, C] and M C bits
};

/// `sum` [M, C] = the sum of mask(left right) over `terms`: the adapters' share of the gradient of their input. The
/// matrices are bf16, R and C are multiples of 8, and rows start on 16-byte boundaries.
void sum_masked_gemms(Stream stream, const Buffer& sum, std::span<const MaskedGemm> terms);

}  // namespace pb::cuda
