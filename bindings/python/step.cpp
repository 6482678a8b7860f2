#include "step.h"

#include <algorithm>
#include <tuple>

namespace pb::python {
namespace {

std::byte* data_of(const DLTensor& tensor) { return static_cast<std::byte*>(tensor.data) + tensor.byte_offset; }

/// Huge if `data` lies before `start`.
std::size_t bytes_between(const void* start, const void* data) {
  return reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(start);
}

Object to_capsule(Owned<DLManagedTensorVersioned> tensor) {
  static constexpr const char* unused = "dltensor_versioned";  // whoever takes the tensor renames the capsule
  Object capsule = own(PyCapsule_New(tensor.get(), unused, [](PyObject* self) {
    if (PyCapsule_IsValid(self, unused) == 0) return;
    Release{}(static_cast<DLManagedTensorVersioned*>(PyCapsule_GetPointer(self, unused)));
  }));
  std::ignore = tensor.release();
  return capsule;
}

template <class Convert>
Object results(const pb_call* call, pb_group group, const Convert& convert) {
  std::size_t count = 0;
  check(pb_call_count(call, group, &count));
  Object all = own(PyDict_New());
  for (std::size_t i = 0; i < count; ++i) {
    const char* name = nullptr;
    DLManagedTensorVersioned* result = nullptr;
    check(pb_call_name(call, group, i, &name));
    check(pb_call_get(call, group, name, &result));
    const Object value = convert(Owned<DLManagedTensorVersioned>(result));
    expect(PyDict_SetItem(all.get(), own(PyUnicode_FromString(name)).get(), value.get()) == 0);
  }
  return all;
}

}  // namespace

Layout::Layout(const DLTensor& tensor)
    : data(data_of(tensor)),
      dtype(tensor.dtype),
      device(tensor.device),
      shape(tensor.shape, tensor.shape + tensor.ndim),
      strides(tensor.strides, tensor.strides + tensor.ndim) {}

std::size_t Layout::bytes_spanned() const {
  std::int64_t last = 0;
  for (std::size_t i = 0; i < shape.size(); ++i) {
    if (shape[i] == 0) return 0;
    last += (shape[i] - 1) * strides[i];
  }
  return static_cast<std::size_t>(last + 1) * dtype.bits / 8;
}

bool Layout::describes(const DLTensor& tensor) const {
  return data == data_of(tensor) && dtype.code == tensor.dtype.code && dtype.bits == tensor.dtype.bits &&
         device.device_type == tensor.device.device_type &&
         std::ranges::equal(shape, std::span(tensor.shape, tensor.ndim)) &&
         std::ranges::equal(strides, std::span(tensor.strides, tensor.ndim));
}

Step::Step(const Host& host, const char* op, PyObject* attrs) : host_(host), attrs_(attrs) {
  pb_call* call = nullptr;
  check(pb_call_new(op, to_text(attrs), &call));
  call_.reset(call);
  known_.reserve(16);
}

void Step::set(pb_group group, const char* name, const DLTensor& tensor, std::uint32_t flags) {
  DLManagedTensorVersioned lent{.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, .dl_tensor = tensor};
  check(pb_call_set(call_.get(), group, name, &lent, flags));
  if (tensor.device.device_type == kDLCUDA) gpu_ = tensor.device.device_id;
}

const Layout& Step::set(pb_group group, const char* name, PyObject* tensor, bool wants_grad) {
  const DLTensor view = host_.view(tensor);
  set(group, name, view,
      PB_VALID_ADDRESS | (group == PB_INPUT ? PB_KEEP_LAYOUT : 0) | (wants_grad ? PB_WANTS_GRAD : 0));
  known_.push_back({Layout(view), share(tensor)});
  return known_.back().layout;
}

void Step::set_shape(const Input& input) {
  const Layout& layout = input.layout;
  set(PB_INPUT, input.name.c_str(),
      {.device = layout.device,
       .ndim = static_cast<std::int32_t>(layout.shape.size()),
       .dtype = layout.dtype,
       .shape = const_cast<std::int64_t*>(layout.shape.data())},
      PB_SHAPE_ONLY | (input.wants_grad ? PB_WANTS_GRAD : 0));
}

void Step::run(pb_status (*pass)(pb_call*)) {
  const Object place =
      own(PyObject_CallFunctionObjArgs(host_.enter(), attrs_, own(PyLong_FromLong(gpu_)).get(), nullptr));
  allocate_ = share(expect(PyTuple_GetItem(place.get(), 0)));
  void* const stream = PyLong_AsVoidPtr(expect(PyTuple_GetItem(place.get(), 1)));
  expect(PyErr_Occurred() == nullptr);
  check(pb_call_set_stream(call_.get(), stream));
  check(pb_call_set_allocator(call_.get(), allocate, release, this));

  // A GPU step only queues work, which takes less time than winning the GIL back from another thread would.
  const pb_status status = gpu_ < 0 ? without_gil([&] { return pass(call_.get()); }) : pass(call_.get());
  if (status != PB_OK && error_type_) {  // the host's own exception says more than the library can of another's memory
    PyErr_Restore(error_type_.release(), error_.release(), traceback_.release());
    throw Raised{};
  }
  check(status);
}

void* Step::allocate(void* context, std::size_t bytes) noexcept {
  auto& self = *static_cast<Step*>(context);
  const PyGILState_STATE gil = PyGILState_Ensure();
  void* data = nullptr;
  try {
    Object owner =
        own(PyObject_CallFunctionObjArgs(self.allocate_.get(), own(PyLong_FromSize_t(bytes)).get(), nullptr));
    void* const address = self.host_.address_of(owner.get());
    self.blocks_.push_back({static_cast<std::byte*>(address), bytes, std::move(owner)});
    data = address;
  } catch (...) {
    PyObject *type = nullptr, *value = nullptr, *traceback = nullptr;
    PyErr_Fetch(&type, &value, &traceback);
    self.error_type_.reset(type);
    self.error_.reset(value);
    self.traceback_.reset(traceback);
  }
  PyGILState_Release(gil);
  return data;
}

void Step::release(void* context, void* data, std::size_t /*bytes*/) noexcept {
  const PyGILState_STATE gil = PyGILState_Ensure();
  std::erase_if(static_cast<Step*>(context)->blocks_, [&](const Block& block) { return block.data == data; });
  PyGILState_Release(gil);
}

Object Step::shapes(pb_group group) const {
  return results(call_.get(), group, [](Owned<DLManagedTensorVersioned> result) {
    const Layout layout(result->dl_tensor);
    return build("(ii)(ii)O", layout.dtype.code, layout.dtype.bits, layout.device.device_type, layout.device.device_id,
                 to_tuple(layout.shape).get());
  });
}

Object Step::tensors(pb_group group) {
  return results(call_.get(), group, [&](Owned<DLManagedTensorVersioned> result) {
    if (group != PB_OUTPUT && result->dl_tensor.data != nullptr) {
      for (const Known& known : known_) {
        if (known.layout.describes(result->dl_tensor)) return share(known.tensor.get());
      }
    }
    return make(std::move(result));
  });
}

Object Step::make(Owned<DLManagedTensorVersioned> result) {
  Layout layout(result->dl_tensor);
  const auto find_owner = [&]() -> std::pair<Object, std::size_t> {
    if (layout.data == nullptr) return {share(Py_None), 0};
    for (const Block& block : blocks_) {
      const std::size_t offset = bytes_between(block.data, layout.data);
      if (offset < block.bytes) return {share(block.owner.get()), offset};
    }
    for (const Known& known : known_) {
      const std::size_t offset = bytes_between(known.layout.data, layout.data);
      if (offset < known.layout.bytes_spanned()) return {share(known.tensor.get()), offset};
    }
    return {to_capsule(std::move(result)), 0};
  };
  const auto [owner, offset] = find_owner();
  Object tensor =
      own(PyObject_CallFunction(host_.make(), "On(ii)(ii)OO", owner.get(), static_cast<Py_ssize_t>(offset),
                                layout.dtype.code, layout.dtype.bits, layout.device.device_type,
                                layout.device.device_id, to_tuple(layout.shape).get(), to_tuple(layout.strides).get()));
  known_.push_back({std::move(layout), share(tensor.get())});
  return tensor;
}

}  // namespace pb::python
