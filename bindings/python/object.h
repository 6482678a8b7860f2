// Python's objects and errors, and the C API's, for C++.
#pragma once

#include <Python.h>
#include <dlpack/dlpack.h>
#include <pullback/c_api.h>

#include <memory>
#include <span>

namespace pb::python {

/// Unwinds to the interpreter, with its exception set.
struct Raised {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
  void operator()(pb_call* call) const { pb_call_free(call); }
  void operator()(DLManagedTensorVersioned* tensor) const { tensor->deleter(tensor); }
};
template <class T>
using Owned = std::unique_ptr<T, Release>;
using Object = Owned<PyObject>;

inline void expect(bool succeeded) {
  if (!succeeded) throw Raised{};
}

template <class T>
T* expect(T* result) {
  expect(result != nullptr);
  return result;
}

[[noreturn]] inline void raise(PyObject* type, const char* message) {
  PyErr_Format(type, "%s", message);
  throw Raised{};
}

inline void check(pb_status status) {
  if (status == PB_OK) return;
  raise(status == PB_BAD_INPUT       ? PyExc_ValueError
        : status == PB_OUT_OF_MEMORY ? PyExc_MemoryError
                                     : PyExc_RuntimeError,
        pb_last_error());
}

inline Object own(PyObject* made) { return Object(expect(made)); }
inline Object share(PyObject* borrowed) { return Object(Py_NewRef(borrowed)); }

template <class... Arguments>
Object build(const char* format, Arguments... arguments) {
  return own(Py_BuildValue(format, arguments...));
}

template <class... Targets>
void parse(PyObject* tuple, const char* format, Targets*... targets) {
  expect(PyArg_ParseTuple(tuple, format, targets...) != 0);
}

inline const char* to_text(PyObject* string) { return expect(PyUnicode_AsUTF8AndSize(string, nullptr)); }

inline Object to_tuple(std::span<const std::int64_t> values) {
  Object tuple = own(PyTuple_New(std::ssize(values)));
  for (Py_ssize_t i = 0; i < std::ssize(values); ++i) {
    PyTuple_SetItem(tuple.get(), i, expect(PyLong_FromLongLong(values[i])));
  }
  return tuple;
}

template <class F>
pb_status without_gil(const F& f) {
  PyThreadState* const thread = PyEval_SaveThread();
  const pb_status status = f();
  PyEval_RestoreThread(thread);
  return status;
}

}  // namespace pb::python
