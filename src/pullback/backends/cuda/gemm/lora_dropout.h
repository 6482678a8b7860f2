// Dropout of the adapters' inputs, inside LoRA's kernels. The masks are those of the op `dropout` with the same keys.
// None is stored: each kernel draws the part that it needs.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/tensor.h>

namespace pb::cuda {

/// Zeroes elements of a dense matrix, and leaves it to its user to scale the rest.
struct DropoutMask {
  DropoutMask() = default;
  /// Empty if nothing would be dropped.
  DropoutMask(const Tensor& key_tensor, double p);
  bool empty() const { return key == nullptr; }

  const Index* key = nullptr;
  std::uint32_t last_dropped = 0;  ///< The largest random word that drops its element.
};

struct MaskedGemm {
  Tensor left, right;  ///< [M, R] and [R, C]
  DropoutMask mask;
};

/// `sum` [M, C] = the sum of mask(left right) over `terms`: the adapters' share of the gradient of their input. All is
/// bf16, R and C are multiples of 8, and rows start on 16-byte boundaries.
void sum_masked_gemms(Stream stream, const Buffer& sum, std::span<const MaskedGemm> terms);

}  // namespace pb::cuda
