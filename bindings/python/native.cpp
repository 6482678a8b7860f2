// A package's _native: the C API for Python's stable ABI. _native.pyi describes its functions.
#include <optional>
#include <tuple>

#include "step.h"

namespace pb::python {
namespace {

std::optional<Host> connected;

const Host& host() {
  if (!connected) raise(PyExc_RuntimeError, "import this package's torch module first");
  return *connected;
}

Object connect(PyObject* arguments) {
  PyObject *tensor = nullptr, *parameter = nullptr, *enter = nullptr, *make = nullptr;
  parse(arguments, "O!O!OO", &PyType_Type, &tensor, &PyType_Type, &parameter, &enter, &make);
  connected = Host(tensor, parameter, enter, make);
  return share(Py_None);
}

Object summarize(PyObject* arguments) { return host().summarize(arguments); }

using Inputs = std::vector<Input>;
constexpr const char* inputs_capsule = "pullback.inputs";

Object to_capsule(std::unique_ptr<Inputs> inputs) {
  Object capsule = own(PyCapsule_New(inputs.get(), inputs_capsule, [](PyObject* self) {
    delete static_cast<Inputs*>(PyCapsule_GetPointer(self, inputs_capsule));
  }));
  std::ignore = inputs.release();
  return capsule;
}

Input to_input(PyObject* description) {
  const char* name = nullptr;
  int wants_grad = 0, device = 0, device_id = 0;
  unsigned char code = 0, bits = 0;
  PyObject* sizes = nullptr;
  parse(description, "sp(bb)(ii)O!", &name, &wants_grad, &code, &bits, &device, &device_id, &PyTuple_Type, &sizes);
  std::vector<std::int64_t> shape(PyTuple_Size(sizes));
  for (Py_ssize_t i = 0; i < std::ssize(shape); ++i) shape[i] = PyLong_AsLongLong(PyTuple_GetItem(sizes, i));
  expect(PyErr_Occurred() == nullptr);
  return {name, wants_grad != 0, {{code, bits, 1}, {static_cast<DLDeviceType>(device), device_id}, std::move(shape)}};
}

Object infer(PyObject* arguments) {
  const char* op = nullptr;
  PyObject *attrs = nullptr, *inputs = nullptr;
  parse(arguments, "sUO!", &op, &attrs, &PyList_Type, &inputs);
  Step step(host(), op, attrs);
  for (Py_ssize_t i = 0; i < PyList_Size(inputs); ++i) step.set_shape(to_input(PyList_GetItem(inputs, i)));
  step.infer();
  return build("OO", step.shapes(PB_OUTPUT).get(), step.shapes(PB_SAVED).get());
}

Object forward(PyObject* arguments) {
  const char* op = nullptr;
  PyObject *attrs = nullptr, *names = nullptr, *wanted = nullptr, *tensors = nullptr;
  parse(arguments, "sUO!O!O!", &op, &attrs, &PyTuple_Type, &names, &PyTuple_Type, &wanted, &PyList_Type, &tensors);
  Step step(host(), op, attrs);
  auto inputs = std::make_unique<Inputs>();
  inputs->reserve(PyTuple_Size(names));
  for (Py_ssize_t i = 0; i < PyTuple_Size(names); ++i) {
    PyObject* const name = PyTuple_GetItem(names, i);
    const bool wants_grad = PySequence_Contains(wanted, name) == 1;
    const Layout& layout = step.set(PB_INPUT, to_text(name), expect(PyList_GetItem(tensors, i)), wants_grad);
    inputs->push_back({to_text(name), wants_grad, {layout.dtype, layout.device, layout.shape}});
  }
  step.run(pb_call_forward);
  const Object outputs = step.tensors(PB_OUTPUT), saved = step.tensors(PB_SAVED);
  return own(PyTuple_Pack(3, outputs.get(), saved.get(), to_capsule(std::move(inputs)).get()));
}

Object vjp(PyObject* arguments) {
  const char* op = nullptr;
  PyObject *attrs = nullptr, *inputs = nullptr, *saved = nullptr, *cotangents = nullptr;
  parse(arguments, "sUOO!O!", &op, &attrs, &inputs, &PyDict_Type, &saved, &PyDict_Type, &cotangents);
  Step step(host(), op, attrs);
  for (const Input& input : *static_cast<Inputs*>(expect(PyCapsule_GetPointer(inputs, inputs_capsule)))) {
    step.set_shape(input);
  }
  for (const auto& [group, tensors] : {std::pair(PB_SAVED, saved), std::pair(PB_COTANGENT, cotangents)}) {
    PyObject *name = nullptr, *tensor = nullptr;
    for (Py_ssize_t at = 0; PyDict_Next(tensors, &at, &name, &tensor) != 0;) step.set(group, to_text(name), tensor);
  }
  step.run(pb_call_vjp);
  return step.tensors(PB_GRADIENT);
}

Object describe_ops(PyObject* arguments) {
  parse(arguments, "");
  std::size_t count = 0;
  check(pb_op_count(&count));
  Object all = build("[]");
  for (std::size_t i = 0; i < count; ++i) {
    const char *name = nullptr, *json = nullptr;
    check(pb_op_name(i, &name));
    check(pb_op_describe(name, &json));
    expect(PyList_Append(all.get(), build("s", json).get()) == 0);
  }
  return all;
}

Object why_no_cuda(PyObject* arguments) {
  parse(arguments, "");
  return build("s", pb_check_cuda() == PB_OK ? "" : pb_last_error());
}

Object synchronize(PyObject* arguments) {
  unsigned long long stream = 0;
  parse(arguments, "K", &stream);
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  check(without_gil([&] { return pb_synchronize(reinterpret_cast<void*>(stream)); }));
  return share(Py_None);
}

Object set_option(PyObject* arguments) {
  const char* name = nullptr;
  long long value = 0;
  parse(arguments, "sL", &name, &value);
  check(pb_set_option(name, value));
  return share(Py_None);
}

Object get_option(PyObject* arguments) {
  const char* name = nullptr;
  std::int64_t value = 0;
  parse(arguments, "s", &name);
  check(pb_get_option(name, &value));
  return own(PyLong_FromLongLong(value));
}

template <Object (*Function)(PyObject*)>
constexpr PyMethodDef method(const char* name) {
  const PyCFunction guarded = [](PyObject* /*module*/, PyObject* arguments) -> PyObject* {
    try {
      return Function(arguments).release();
    } catch (const Raised&) {
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    }
  };
  return {name, guarded, METH_VARARGS, nullptr};
}

}  // namespace
}  // namespace pb::python

PyMODINIT_FUNC PyInit__native() {  // NOLINT(clang-diagnostic-reserved-identifier)
  using namespace pb::python;
  static PyMethodDef methods[] = {method<connect>("connect"),
                                  method<summarize>("summarize"),
                                  method<infer>("infer"),
                                  method<forward>("forward"),
                                  method<vjp>("vjp"),
                                  method<describe_ops>("describe_ops"),
                                  method<why_no_cuda>("why_no_cuda"),
                                  method<synchronize>("synchronize"),
                                  method<set_option>("set_option"),
                                  method<get_option>("get_option"),
                                  {}};
  static PyModuleDef definition = {.m_base = PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};
  return PyModuleDef_Init(&definition);
}
