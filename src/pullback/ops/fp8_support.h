// Where fp8 products run. Internal.
#pragma once

#include <pullback/core/tensor.h>

namespace pb::detail {

/// Why this card has no fp8 products; empty if it has.
inline std::string why_no_fp8(const DeviceInfo& card) {
  if (card.capability >= 89) return {};
  return text("fp8 needs a GPU of sm_89 or later, such as Ada or Hopper, but ", card.name, " is sm_", card.capability);
}

/// The same for a layer. The CPU emulates fp8 in every dtype.
inline std::string why_no_fp8(TensorOptions options) {
  if (options.device == Device::cpu || !has_cuda()) return {};
  if (options.dtype != DType::bf16) return text("on the GPU, fp8 needs a model in bf16, got ", options.dtype);
  return why_no_fp8(backend(Device::cuda).info());
}

}  // namespace pb::detail
