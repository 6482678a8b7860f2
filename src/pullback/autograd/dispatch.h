// Running an op with no tape. These three calls carry the tape, the checker and the bindings.
#pragma once

#include <pullback/autograd/observer.h>
#include <pullback/core/generator.h>
#include <pullback/core/op.h>

namespace pb {

/// What a forward leaves for its VJP: the op, with placeholders for the tensors that are not `saved`.
struct Saved {
  AnyOp op;
  TensorOptions options;  ///< The op's dtype and device.
  ScopeName scope;
  Location where;
  Generator random;       ///< As it was before the call, so that a `compose` can be run again.
  bool declined = false;  ///< `cuda_applies` said no, so the CUDA VJP does not apply either.
};

/// Checks a call and sets its outputs to placeholders. The inputs may be placeholders too.
void infer(OpRef op, Location where = {});

/// Sets the outputs. A gradient is prepared for each input tensor that `wants_grad`.
Saved forward(OpRef op, Location where = {});

/// The wanted gradients by input name, each in its input's dtype or a wider one. A missing cotangent counts as zero.
NamedTensors vjp(Saved saved, NamedTensors cotangents);

/// Replaces one of an op's kernels on this thread until the scope ends. The replacement sees what `cpu`, `cuda` or
/// their VJPs would see, and may call them.
class KernelOverride {
 public:
  using Kernel = std::function<void(void* op)>;
  KernelOverride(const OpDef& def, Device device, Pass pass, Kernel kernel);
  static const Kernel* find(const OpDef& def, Device device, Pass pass);

 private:
  const OpDef& def_;
  Device device_;
  Pass pass_;
  Kernel kernel_;
  Scoped<const KernelOverride*> scoped_;
};

template <class Op, class F>
[[nodiscard]] KernelOverride replace_kernel(Device device, Pass pass, F kernel) {
  return {op_def<Op>(), device, pass, [kernel](void* op) { kernel(*static_cast<Op*>(op)); }};
}

}  // namespace pb
