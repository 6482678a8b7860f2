// PyTorch, as far as the extension knows it: through DLPack's table of C functions, and a few names.
#pragma once

#include <string>

#include "object.h"

namespace pb::python {

/// The arguments of `_native.connect`. They are kept until the process ends.
class Host {
 public:
  Host(PyObject* tensor_type, PyObject* parameter_type, PyObject* enter, PyObject* make);

  /// Its sizes are the tensor's own, and last only until Python runs again.
  DLTensor view(PyObject* tensor) const;
  /// `_native.summarize`.
  Object summarize(PyObject* values) const;
  void* address_of(PyObject* memory) const;

  PyObject* enter() const { return enter_; }
  PyObject* make() const { return make_; }

 private:
  bool add(PyObject* value, int depth, std::string& key, PyObject* tensors) const;
  bool add_tensor(PyObject* tensor, std::string& key) const;

  int (*view_)(void* tensor, DLTensor* out) = nullptr;
  PyTypeObject *tensor_type_, *parameter_type_;
  PyObject *enter_, *make_;
  PyObject *data_ptr_, *is_neg_, *requires_grad_;
};

}  // namespace pb::python
