// What forward and VJP share: choosing a kernel, and running it. Internal.
#pragma once

#include <pullback/autograd/dispatch.h>
#include <pullback/autograd/nvtx_range.h>

namespace pb::detail {

/// The kernel for one pass of an op on one device.
struct KernelChoice {
  enum class Kind : std::uint8_t { none, device, portable, composed };
  Kind kind = Kind::none;
  OpDef::Kernel kernel = nullptr;
  const KernelOverride::Kernel* replacement = nullptr;
};

/// `declined`: the op's CUDA kernels do not apply to this call.
KernelChoice choose_kernel(const OpDef& def, Pass pass, Device device, bool declined);

/// Recording must be off. A CPU kernel sees its float tensors, and in a VJP their gradients, widened.
void run_kernel(const KernelChoice& choice, OpRef op, std::span<const FieldRef> fields, Pass pass,
                TensorOptions options);

/// It waits for the GPU. False for an undefined tensor.
bool has_nan(const Tensor& tensor);

/// Whether this thread is inside a VJP, or a forward kernel with an input that wants a gradient.
bool is_training();

/// What `updates_state` returns.
bool& updating_flag();

/// One forward or VJP in progress on this thread.
class Frame : Pinned {
 public:
  /// Tells the observers that it begins.
  Frame(OpRef op, Pass pass, Location where);
  /// Tells them that it has ended and, in debug mode, looks for faults and NaN.
  void finish() const;
  /// Whether no op is running on this thread.
  static bool outermost();

 private:
  void notify(void (Observer::*hook)(const OpEvent&)) const;

  OpRef op_;
  Pass pass_;
  Location where_;
  Scoped<int> depth_;
  Scoped<bool> updating_{updating_flag(), updating_flag() && pass_ != Pass::vjp};
  NvtxRange range_;
};

}  // namespace pb::detail
