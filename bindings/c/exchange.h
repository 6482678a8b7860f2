// Tensors to and from DLPack, with no copy.
#pragma once

#include <dlpack/dlpack.h>
#include <pullback/backends/external_stream.h>
#include <pullback/core/tensor.h>

namespace pb::c_api {

struct RunDeleter {
  void operator()(DLManagedTensorVersioned* tensor) const {
    if (tensor->deleter != nullptr) tensor->deleter(tensor);
  }
};
using Managed = std::unique_ptr<DLManagedTensorVersioned, RunDeleter>;

/// Where managed memory is: DLPack gives it the id 0, whichever GPU uses it.
inline constexpr int any_gpu = detail::ExternalStream::any_gpu;

/// A tensor, and what DLPack says of it that `Tensor` cannot.
struct Foreign {
  Tensor tensor;
  int gpu = 0;
  bool read_only = false;
};

/// The result owns `managed`, unless it is only a placeholder. `name` is for errors.
Foreign from_dlpack(Managed managed, std::string_view name, bool shape_only);
Managed to_dlpack(const Foreign& from);

}  // namespace pb::c_api
