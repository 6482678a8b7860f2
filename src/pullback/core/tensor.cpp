// Layouts and views. Whatever moves data is in transfer.cpp.
#include <pullback/core/tensor.h>

#include <optional>

namespace pb {
namespace {

bool is_row_major(const Shape& shape, const Shape& strides) {
  Index expected = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

/// The strides that read the same elements in the same order under `shape`, if there are any.
std::optional<Shape> strides_for(const Tensor& tensor, const Shape& shape) {
  if (tensor.is_dense()) return dense_strides(shape);
  Shape runs = tensor.shape(), run_strides = tensor.strides();
  coalesce(runs, {&run_strides, 1});
  // Each run of evenly spaced elements must be cut into whole new axes.
  Shape strides = shape;
  int run = runs.rank() - 1;
  Index covered = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    if (covered == runs[run] && run > 0) --run, covered = 1;
    strides[axis] = run_strides[run] * covered;
    covered *= shape[axis];
    if (runs[run] % covered != 0) return std::nullopt;
  }
  return strides;
}

}  // namespace

Tensor Tensor::placeholder(const Shape& shape, TensorOptions options) {
  require(options.dtype != DType::fp64 || options.device == Device::cpu,
          "fp64 tensors exist only on the CPU; use fp32 or bf16 on cuda");
  const Index numel = shape.numel();
  Tensor tensor;
  tensor.data_ = std::make_shared<detail::TensorData>(
      detail::TensorData{nullptr, shape, dense_strides(shape), 0, numel, options, true});
  return tensor;
}

Tensor Tensor::allocate(const Shape& shape, TensorOptions options) {
  Tensor tensor = placeholder(shape, options);
  tensor.data_->storage = std::make_shared<Storage>(tensor.bytes(), options.device);
  return tensor;
}

Tensor Tensor::over(std::shared_ptr<Storage> storage, const Shape& shape, TensorOptions options) {
  const Tensor origin = placeholder({0}, options);
  origin.data_->storage = std::move(storage);
  return origin.view(shape, dense_strides(shape));
}

Tensor borrow(void* data, const Shape& shape, TensorOptions options, std::shared_ptr<const void> owner) {
  const Index element = size_of(options.dtype), bytes = shape.numel() * element;
  const Backend& device = backend(options.device);
  if (bytes > 0) {
    require(data != nullptr, "borrow: data is null");
    require(reinterpret_cast<std::uintptr_t>(data) % static_cast<std::uintptr_t>(element) == 0,
            "borrow: data is not aligned for ", options.dtype);
    require(device.can_reach(data), "borrow: data is not in memory that ", options.device,
            " can reach; tensor() copies it there");
  }
  return Tensor::over(std::make_shared<Storage>(data, bytes, options.device, std::move(owner)), shape, options);
}

bool Tensor::overlaps_itself() const {
  if (is_dense()) return false;
  // Taken from the shortest stride up, each axis must step over all that the shorter ones reach.
  std::vector<std::pair<Index, Index>> axes;
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape()[axis] > 1) axes.emplace_back(strides()[axis], shape()[axis]);
  }
  std::sort(axes.begin(), axes.end());
  Index reach = 0;
  for (const auto& [stride, size] : axes) {
    if (stride <= reach) return true;
    reach += stride * (size - 1);
  }
  return false;
}

bool Tensor::is_sole_owner() const {
  return is_only_handle() && self().storage.use_count() == 1 && !storage().is_borrowed() && !overlaps_itself();
}

Tensor Tensor::set_wants_grad(bool wanted) const {
  require(!wanted || is_float(dtype()), "set_wants_grad: only float tensors have gradients, got ", *this);
  self().wants_grad = wanted;
  return *this;
}

Tensor Tensor::detached() const {
  Tensor result;
  detail::TensorData& data = *(result.data_ = std::make_shared<detail::TensorData>(self()));
  data.wants_grad = false;
  data.tape = 0;
  if (data.storage) data.version = data.storage->version();
  return result;
}

Tensor Tensor::view(const Shape& shape, const Shape& strides, Index offset) const {
  require_untracked();
  const detail::TensorData& base = self();
  const Index numel = shape.numel();
  require(shape.rank() == strides.rank(), "view: the shape ", shape, " and the strides ", strides, " differ in rank");
  Index first = base.offset;
  if (numel > 0) {
    bool valid = !__builtin_add_overflow(first, offset, &first) && first >= 0;
    Index last = first;
    for (int axis = 0; axis < shape.rank() && valid; ++axis) {
      Index reach = 0;
      valid = strides[axis] >= 0 && !__builtin_mul_overflow(strides[axis], shape[axis] - 1, &reach) &&
              !__builtin_add_overflow(last, reach, &last);
    }
    require(valid && (is_placeholder() || last < base.storage->bytes() / size_of(dtype())), "view: the shape ", shape,
            " with strides ", strides, " and offset ", offset, " leaves the storage of ", *this);
  }
  const bool dense = numel == 0 || is_row_major(shape, strides);
  Tensor result;
  result.data_ = std::make_shared<detail::TensorData>(detail::TensorData{
      base.storage, shape, dense ? dense_strides(shape) : strides, first, numel, base.options, dense});
  if (base.storage) result.data_->version = base.storage->version();
  return result;
}

Tensor Tensor::reinterpreted(DType other, const Shape& shape, const Shape& strides) const {
  require_untracked();
  const Index first_byte = self().offset * size_of(dtype());
  require(first_byte % size_of(other) == 0, "reinterpreted: this ", *this, " tensor is not aligned for ", other);
  return over(data_->storage, {0}, options(other)).view(shape, strides, first_byte / size_of(other));
}

Tensor Tensor::reshaped(const Shape& shape) const {
  require(shape.numel() == numel(), "cannot reshape ", *this, " to ", shape);
  if (const auto strides = strides_for(*this, shape)) return view(shape, *strides);
  return is_placeholder() ? placeholder(shape, options()) : copy().reshaped(shape);
}

Tensor Tensor::expanded(const Shape& shape) const {
  require(shape.rank() >= rank(), "cannot broadcast ", *this, " to ", shape);
  Shape new_strides = shape;
  for (int axis = -1; axis >= -shape.rank(); --axis) {
    const Index size = axis >= -rank() ? this->shape()[axis] : 1;
    require(size == shape[axis] || size == 1, "cannot broadcast ", *this, " to ", shape);
    new_strides[axis] = size == 1 ? 0 : strides()[axis];
  }
  return view(shape, new_strides);
}

Tensor Tensor::narrowed(Index axis, Index start, Index length) const {
  require(start >= 0 && length >= 0 && length <= size(axis) - start, "cannot take ", length, " entries from ", start,
          " along axis ", axis, " of ", *this);
  Shape new_shape = shape();
  new_shape[axis] = length;
  return view(new_shape, strides(), start * stride(axis));
}

Tensor Tensor::transposed(Index axis_a, Index axis_b) const {
  const int a = axis_index(axis_a, rank()), b = axis_index(axis_b, rank());
  Shape new_shape = shape(), new_strides = strides();
  std::swap(new_shape[a], new_shape[b]);
  std::swap(new_strides[a], new_strides[b]);
  return view(new_shape, new_strides);
}

std::string to_string(const Tensor& tensor) {
  return tensor.defined() ? text(tensor.dtype(), tensor.shape()) : "no tensor";
}

}  // namespace pb
