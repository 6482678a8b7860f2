// One step of one op, on memory that stays PyTorch's.
#pragma once

#include <vector>

#include "host.h"

namespace pb::python {

/// What DLPack says of a tensor, kept.
struct Layout {
  Layout(DLDataType dtype, DLDevice device, std::vector<std::int64_t> shape)
      : dtype(dtype), device(device), shape(std::move(shape)) {}
  explicit Layout(const DLTensor& tensor);

  std::size_t bytes_spanned() const;
  bool describes(const DLTensor& tensor) const;

  std::byte* data = nullptr;
  DLDataType dtype;
  DLDevice device;
  std::vector<std::int64_t> shape, strides;
};

/// What a shape rule, or a VJP that is restored, must know of an input.
struct Input {
  std::string name;
  bool wants_grad;
  Layout layout;
};

class Step {
 public:
  Step(const Host& host, const char* op, PyObject* attrs);

  /// The result lasts until the next tensor is set.
  const Layout& set(pb_group group, const char* name, PyObject* tensor, bool wants_grad = false);
  void set_shape(const Input& input);

  void infer() { check(pb_call_infer(call_.get())); }
  /// Runs `pb_call_forward` or `pb_call_vjp` on the host's stream and memory.
  void run(pb_status (*pass)(pb_call*));

  /// A dict of (dtype, device, shape).
  Object shapes(pb_group group) const;
  /// A dict of tensors. Outputs are new; any other result that equals a known tensor is that one, so that autograd sees
  /// it.
  Object tensors(pb_group group);

 private:
  struct Block {
    std::byte* data;
    std::size_t bytes;
    Object owner;
  };
  struct Known {
    Layout layout;
    Object tensor;
  };

  static void* allocate(void* context, std::size_t bytes) noexcept;
  static void release(void* context, void* data, std::size_t bytes) noexcept;
  void set(pb_group group, const char* name, const DLTensor& tensor, std::uint32_t flags);
  Object make(Owned<DLManagedTensorVersioned> result);

  const Host& host_;
  PyObject* attrs_;
  int gpu_ = -1;
  Object allocate_, error_type_, error_, traceback_;
  std::vector<Block> blocks_;
  std::vector<Known> known_;  // those that were set, then those that were made
  Owned<pb_call> call_;       // last, since it releases blocks as it goes
};

}  // namespace pb::python
