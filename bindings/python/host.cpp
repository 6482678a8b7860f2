#include "host.h"

namespace pb::python {
namespace {

/// The start of `DLPackExchangeAPI`, which headers before 1.3 lack.
struct Exchange {
  DLPackVersion version;
  const Exchange* older;
  void (*unused[3])();
  int (*dltensor_from_py_object_no_sync)(void* tensor, DLTensor* out);
};

template <class... Values>
bool append(std::string& key, const Values&... values) {
  (key.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
  return true;
}

}  // namespace

Host::Host(PyObject* tensor_type, PyObject* parameter_type, PyObject* enter, PyObject* make)
    : tensor_type_(reinterpret_cast<PyTypeObject*>(Py_NewRef(tensor_type))),
      parameter_type_(reinterpret_cast<PyTypeObject*>(Py_NewRef(parameter_type))),
      enter_(Py_NewRef(enter)),
      make_(Py_NewRef(make)),
      data_ptr_(expect(PyUnicode_InternFromString("data_ptr"))),
      is_neg_(expect(PyUnicode_InternFromString("is_neg"))),
      requires_grad_(expect(PyUnicode_InternFromString("requires_grad"))) {
  const Object capsule = own(PyObject_GetAttrString(tensor_type, "__dlpack_c_exchange_api__"));
  const auto* table = static_cast<const Exchange*>(expect(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api")));
  while (table != nullptr && table->version.major != DLPACK_MAJOR_VERSION) table = table->older;
  if (table != nullptr) view_ = table->dltensor_from_py_object_no_sync;
  if (view_ == nullptr) raise(PyExc_ImportError, "this PyTorch cannot show its tensors as DLPack 1.x");
}

DLTensor Host::view(PyObject* tensor) const {
  if (PyObject_TypeCheck(tensor, tensor_type_) == 0) raise(PyExc_TypeError, "expected a tensor");
  DLTensor made{};
  expect(view_(tensor, &made) == 0);
  return made;
}

void* Host::address_of(PyObject* memory) const {
  return expect(PyLong_AsVoidPtr(own(PyObject_CallMethodObjArgs(memory, data_ptr_, nullptr)).get()));
}

Object Host::summarize(PyObject* values) const {
  std::string key;
  key.reserve(512);
  const Object tensors = own(PyList_New(0));
  const bool is_plain = add(values, 0, key, tensors.get());
  const Object bytes = is_plain ? own(PyBytes_FromStringAndSize(key.data(), std::ssize(key))) : share(Py_None);
  return own(PyTuple_Pack(2, bytes.get(), tensors.get()));
}

// Types and bits are compared, since Python holds True, 1 and 1.0 equal, and 0.0 and -0.0.
bool Host::add(PyObject* value, int depth, std::string& key, PyObject* tensors) const {
  const PyTypeObject* const type = Py_TYPE(value);
  if (type == tensor_type_ || type == parameter_type_) {
    expect(PyList_Append(tensors, value) == 0);
    return add_tensor(value, key);
  }
  if (value == Py_None) return append(key, 'n');
  if (type == &PyBool_Type) return append(key, 'b', value == Py_True);
  if (type == &PyFloat_Type) return append(key, 'f', PyFloat_AsDouble(value));
  if (type == &PyLong_Type) {
    int overflow = 0;
    append(key, 'i', PyLong_AsLongLongAndOverflow(value, &overflow));
    return overflow == 0;
  }
  if (type == &PyUnicode_Type) {
    Py_ssize_t size = 0;
    const char* const text = PyUnicode_AsUTF8AndSize(value, &size);
    if (text == nullptr) return PyErr_Clear(), false;
    append(key, 's', size);
    key.append(text, size);
    return true;
  }
  constexpr int deepest = 2;  // a list among the arguments
  if ((type != &PyTuple_Type && type != &PyList_Type) || depth > deepest) return false;
  const Object items = own(PySequence_Tuple(value));
  const Py_ssize_t count = PyTuple_Size(items.get());
  append(key, '(', count);
  for (Py_ssize_t i = 0; i < count; ++i) {
    if (!add(PyTuple_GetItem(items.get(), i), depth + 1, key, tensors)) return false;
  }
  return true;
}

bool Host::add_tensor(PyObject* tensor, std::string& key) const {
  DLTensor seen{};
  if (view_(tensor, &seen) != 0) return PyErr_Clear(), false;  // sparse, nested or on meta
  append(key, 't', seen.dtype, seen.device, own(PyObject_GetAttr(tensor, requires_grad_)).get() == Py_True);
  return own(PyObject_CallMethodObjArgs(tensor, is_neg_, nullptr)).get() == Py_False;
}

}  // namespace pb::python
