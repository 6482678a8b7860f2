#include "exchange.h"

namespace pb::c_api {
namespace {

/// In the order of `DType`.
constexpr std::array<DLDataType, 7> dlpack_types{{{kDLFloat, 64, 1},
                                                  {kDLFloat, 32, 1},
                                                  {kDLBfloat, 16, 1},
                                                  {kDLInt, 64, 1},
                                                  {kDLInt, 32, 1},
                                                  {kDLUInt, 8, 1},
                                                  {kDLBool, 8, 1}}};
static_assert(dlpack_types.size() == names_of(DType{}).size());

DType dtype_from(DLDataType type, std::string_view name) {
  require(type.lanes == 1, name, " must have 1 lane, got ", type.lanes);
  for (std::size_t i = 0; i < dlpack_types.size(); ++i) {
    if (dlpack_types[i].code == type.code && dlpack_types[i].bits == type.bits) return static_cast<DType>(i);
  }
  constexpr std::array kinds{"int", "uint", "fp", "handle", "bf", "complex", "bool"};
  fail(name, " must be one of ", comma_separated(names_of(DType{})), ", got ",
       type.code < kinds.size() ? text(kinds[type.code], type.bits) : text("DLPack's type ", type.code));
}

Device device_from(const DLDevice& device, std::string_view name) {
  std::int32_t type = 0;  // a later DLPack has values that this enum cannot hold
  std::memcpy(&type, &device.device_type, sizeof type);
  if (type == kDLCPU || type == kDLCUDAHost) return Device::cpu;
  require(type == kDLCUDA || type == kDLCUDAManaged, name, " must be on the CPU or a CUDA GPU, got DLPack's device ",
          type);
  require(device.device_id >= 0, name, " is on cuda:", device.device_id, ", which cannot exist");
  return Device::cuda;
}

/// The stride of an axis of one entry means nothing, so producers put anything there.
Shape strides_from(const DLTensor& from, const Shape& dense, std::string_view name) {
  if (from.strides == nullptr) return dense;
  Shape strides = dense;
  for (int axis = 0; axis < from.ndim; ++axis) {
    if (from.shape[axis] > 1) strides[axis] = from.strides[axis];
    require(strides[axis] >= 0, name, " has the negative stride ", strides[axis], "; pass a copy");
  }
  return strides;
}

/// From the first element to the end of the last.
Index bytes_spanned(const Shape& shape, const Shape& strides, DType dtype, std::string_view name) {
  Index span = 1;
  bool overflows = false;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    Index reach = 0;
    overflows |= __builtin_mul_overflow(strides[axis], shape[axis] - 1, &reach);
    overflows |= __builtin_add_overflow(span, reach, &span);
  }
  overflows |= __builtin_mul_overflow(span, size_of(dtype), &span);
  require(!overflows, name, " has the strides ", strides, ", which reach past any memory");
  return span;
}

/// `Storage` would wait for the GPU before it dropped an owner. DLPack leaves that order to the stream.
struct Borrowed {
  Borrowed(Managed managed, void* data, Index bytes, Device device)
      : owner(std::move(managed)), storage(data, bytes, device, nullptr) {
    if (owner->deleter == nullptr) owner.reset();  // the struct may be on the caller's stack
  }
  Managed owner;
  Storage storage;
};

struct Lent {
  DLManagedTensorVersioned managed{};
  Tensor tensor;
  Shape shape, strides;
};

}  // namespace

Foreign from_dlpack(Managed managed, std::string_view name, bool shape_only) {
  require(managed->version.major == DLPACK_MAJOR_VERSION, name, " must be of DLPack ", DLPACK_MAJOR_VERSION, ".x, got ",
          managed->version.major, '.', managed->version.minor);
  const DLTensor& from = managed->dl_tensor;
  require(from.ndim >= 0 && from.ndim <= max_rank, name, " must have 0 to ", max_rank, " axes, got ", from.ndim);
  require(from.ndim == 0 || from.shape != nullptr, "the shape of ", name, " is null");
  const Shape shape(std::span(from.shape, static_cast<std::size_t>(from.ndim)));
  require(std::ranges::all_of(shape, [](Index size) { return size >= 0; }), name, " has a negative size: ", shape);
  const TensorOptions options{dtype_from(from.dtype, name), device_from(from.device, name)};
  const int gpu = from.device.device_type == kDLCUDAManaged ? any_gpu : from.device.device_id;
  const bool read_only = (managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0;
  if (shape_only) return {Tensor::placeholder(shape, options), gpu, read_only};

  const bool is_empty = shape.numel() == 0;
  const Shape dense = dense_strides(shape), strides = is_empty ? dense : strides_from(from, dense, name);
  const Index bytes = is_empty ? 0 : bytes_spanned(shape, strides, options.dtype, name);
  require(bytes == 0 || from.data != nullptr, "the data of ", name, " is null");
  std::byte* data = bytes == 0 ? nullptr : static_cast<std::byte*>(from.data) + from.byte_offset;
  require(reinterpret_cast<std::uintptr_t>(data) % static_cast<std::uintptr_t>(size_of(options.dtype)) == 0,
          "the data of ", name, " is not aligned for ", options.dtype);
  const auto borrowed = std::make_shared<Borrowed>(std::move(managed), data, bytes, options.device);
  std::shared_ptr<Storage> storage(borrowed, &borrowed->storage);
  if (strides == dense) return {Tensor::over(std::move(storage), shape, options), gpu, read_only};
  return {Tensor::over(std::move(storage), {0}, options).view(shape, strides), gpu, read_only};
}

Managed to_dlpack(const Foreign& from) {
  const Tensor& tensor = from.tensor;
  auto* lent = new Lent{.tensor = tensor, .shape = tensor.shape(), .strides = tensor.strides()};
  lent->managed = {
      .version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION},
      .manager_ctx = lent,
      .deleter = [](DLManagedTensorVersioned* self) { delete static_cast<Lent*>(self->manager_ctx); },
      .flags = from.read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0,
      .dl_tensor = {.data = tensor.is_placeholder() || tensor.numel() == 0 ? nullptr : tensor.address(),
                    .device = tensor.device() == Device::cuda ? DLDevice{kDLCUDA, from.gpu} : DLDevice{kDLCPU, 0},
                    .ndim = tensor.rank(),
                    .dtype = dlpack_types[static_cast<std::size_t>(tensor.dtype())],
                    .shape = &lent->shape[0],
                    .strides = &lent->strides[0],
                    .byte_offset = 0}};
  return Managed(&lent->managed);
}

}  // namespace pb::c_api
