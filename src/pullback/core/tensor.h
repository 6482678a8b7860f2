// The strided tensor. Nothing in this file is recorded on a tape; the differentiable forms are in ops/. So that no
// gradient is lost in silence, the views and copies here refuse a tensor that a recording tape tracks.
#pragma once

#include <pullback/core/member_mark.h>
#include <pullback/core/shape.h>
#include <pullback/core/storage.h>

#include <iosfwd>
#include <map>
#include <vector>

namespace pb {

/// The dtype and device of a new tensor.
struct TensorOptions {
  DType dtype = DType::fp32;
  Device device = Device::cpu;
  friend bool operator==(TensorOptions, TensorOptions) = default;
};

class Module;

namespace detail {
struct TensorData {
  std::shared_ptr<Storage> storage;  // null in a placeholder
  Shape shape, strides;
  Index offset = 0, numel = 0;
  TensorOptions options;
  bool dense = false, wants_grad = false;
  std::uint32_t version = 0;  // the storage's, when this tensor or its history was made
  std::int32_t value = 0;     // its history: which value
  std::uint64_t tape = 0;     // of which tape, if any
};

/// Defined by the tape.
void refuse_if_tracked(const Tensor& tensor);
/// Defined by nn/.
void refuse_if_declared(const Tensor& member);
}  // namespace detail

/// A cheap handle to a view of a storage. Copies of a handle are the same tensor. Strides are in elements, and never
/// negative.
class Tensor {
 public:
  /// No tensor: an absent optional input, or a gradient that nobody wants.
  Tensor() = default;
  Tensor(const Tensor& other) = default;
  Tensor(Tensor&& other) noexcept = default;
  /// Makes this handle name another tensor, which is an error for a module's parameter or buffer: see `assign`.
  Tensor& operator=(const Tensor& other) { return rebind(other); }  // NOLINT(bugprone-unhandled-self-assignment)
  Tensor& operator=(Tensor&& other) {  // NOLINT(bugprone-exception-escape, performance-noexcept-move-constructor)
    return rebind(std::move(other));
  }
  /// A dense tensor with unspecified contents.
  static Tensor allocate(const Shape& shape, TensorOptions options);
  /// A dense tensor at the start of `storage`.
  static Tensor over(std::shared_ptr<Storage> storage, const Shape& shape, TensorOptions options);
  /// A shape, a dtype and a device, with no contents.
  static Tensor placeholder(const Shape& shape, TensorOptions options);

  bool defined() const { return data_ != nullptr; }
  bool is_placeholder() const { return !self().storage; }
  /// Whether both handles are the same tensor.
  bool is(const Tensor& other) const { return data_ == other.data_; }

  const Shape& shape() const { return self().shape; }
  const Shape& strides() const { return self().strides; }
  int rank() const { return shape().rank(); }
  Index size(Index axis) const { return shape()[axis_index(axis, rank())]; }
  Index stride(Index axis) const { return strides()[axis_index(axis, rank())]; }
  Index numel() const { return self().numel; }
  Index bytes() const { return numel() * size_of(dtype()); }
  DType dtype() const { return self().options.dtype; }
  Device device() const { return self().options.device; }
  TensorOptions options() const { return self().options; }
  TensorOptions options(DType other) const { return {other, device()}; }

  /// The tensor as a matrix: the last axis, and the product of all before it.
  Index cols() const { return rank() == 0 ? 1 : shape()[-1]; }
  Index rows() const { return cols() > 0 ? numel() / cols() : shape().slice(0, rank() - 1).numel(); }

  /// Row-major, with no gaps.
  bool is_dense() const { return self().dense; }
  /// The first element is on a 16-byte boundary.
  bool is_aligned() const { return reinterpret_cast<std::uintptr_t>(address()) % 16 == 0; }
  /// Whether two elements may share an address, as in a broadcast.
  bool overlaps_itself() const;
  /// Whether no other handle or view can reach these elements, so that overwriting them is invisible.
  bool is_sole_owner() const;

  /// The first element, in the device's memory. Null for an undefined tensor, so optional inputs need no branch.
  template <class T>
  const T* data() const {
    if (!defined()) return nullptr;
    require(dtype() == dtype_of<T>(), "a ", dtype(), " tensor was read as ", dtype_of<T>());
    return static_cast<const T*>(address());
  }
  /// `data` for writing. It counts as a write, so a tape that saved the old contents fails instead of using the new.
  template <class T>
  T* mutable_data(Location where = {}) const {
    storage().note_write({"mutable_data", where});
    return const_cast<T*>(data<T>());
  }
  /// Row `r` of a dense CPU tensor.
  template <class T = double>
  std::span<const T> row(Index r) const {
    return {data<T>() + r * cols(), static_cast<std::size_t>(cols())};
  }
  /// The first element with no type and no bookkeeping, for backends.
  void* address() const { return storage().data() + self().offset * size_of(dtype()); }
  Storage& storage() const {
    require(!is_placeholder(), "a tensor has a shape but no contents; if a VJP reads a field, mark the field `saved`");
    return *data_->storage;
  }

  /// The only element, and all elements in row-major order. Both wait for the GPU.
  template <class T = double>
  T item() const {
    require(numel() == 1, "item: the tensor must have one element, got ", *this);
    return to_vector<T>()[0];
  }
  template <class T = double>
  std::vector<T> to_vector() const {
    const Tensor host = detached().copy({dtype_of<T>(), Device::cpu});
    // NOLINTNEXTLINE(modernize-return-braced-init-list): in braces, two pointers would be two bools
    return std::vector<T>(host.data<T>(), host.data<T>() + numel());
  }

  /// Fills `values`, a vector, array or span of as many elements, in row-major order. It waits for the GPU.
  template <class Values>
  void copy_to(Values&& values) const {
    using T = std::remove_reference_t<decltype(*std::data(values))>;
    copy_to(std::data(values), std::ssize(values), dtype_of<T>());
  }
  void copy_to(void* values, Index count, DType dtype) const;

  /// Whether tapes differentiate with respect to this tensor. Only float tensors can want a gradient.
  bool wants_grad() const { return self().wants_grad; }
  Tensor set_wants_grad(bool wanted = true) const;

  /// The same elements, as a new tensor with no history that wants no gradient. Never refused.
  Tensor detached() const;
  /// Another view of the same storage. `offset` counts from this tensor's first element.
  Tensor view(const Shape& shape, const Shape& strides, Index offset = 0) const;
  /// The same elements under another shape: a view where the strides allow, else a dense copy.
  Tensor reshaped(const Shape& shape) const;
  Tensor as_matrix() const { return reshaped({rows(), cols()}); }
  /// Views: broadcast to `shape`; `length` entries of `axis` from `start`; two axes swapped.
  Tensor expanded(const Shape& shape) const;
  Tensor narrowed(Index axis, Index start, Index length) const;
  Tensor transposed(Index axis_a = -2, Index axis_b = -1) const;
  /// The bytes from this tensor's first element on, read as another dtype. The strides count elements of that.
  Tensor reinterpreted(DType dtype, const Shape& shape, const Shape& strides) const;
  /// A dense copy with no history.
  Tensor copy(TensorOptions options) const;
  Tensor copy() const { return copy(options()); }
  /// This tensor if it is dense and aligned, else a copy.
  Tensor dense() const {
    require_untracked();
    return is_dense() && is_aligned() ? *this : copy();
  }

  /// For the tape.
  detail::TensorData& self() const {
    require(defined(), "an undefined tensor was used");
    return *data_;
  }
  bool is_only_handle() const { return data_.use_count() == 1; }
  void require_untracked() const {
    if (self().tape != 0 || self().wants_grad) detail::refuse_if_tracked(*this);
  }

 private:
  friend class Module;

  template <class Other>
  Tensor& rebind(Other&& other) {
    if (mark_.forbids(other.mark_) && data_ != other.data_) detail::refuse_if_declared(*this);
    mark_ = static_cast<Other&&>(other).mark_;
    data_ = std::forward<Other>(other).data_;
    return *this;
  }

  std::shared_ptr<detail::TensorData> data_;
  detail::MemberMark mark_;
};

std::string to_string(const Tensor& tensor);  ///< "bf16[8, 512]"

/// Prints the dtype, the shape and the values, with only the ends of the long axes of a large tensor.
std::ostream& operator<<(std::ostream& out, const Tensor& tensor);
std::ostream& operator<<(std::ostream& out, const Shape& shape);
std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, Device device);

using NamedTensors = std::map<std::string, Tensor, std::less<>>;

/// A tensor that a kernel is filling: a gradient or a workspace. Its `data` is writable, and counts no write.
struct Buffer : Tensor {  // NOLINT(bugprone-exception-escape): as Tensor's assignment
  Buffer() = default;
  Buffer(Tensor tensor) : Tensor(std::move(tensor)) {}  // NOLINT(google-explicit-constructor)

  template <class T>
  T* data() const {
    return const_cast<T*>(Tensor::data<T>());
  }
  template <class T = double>
  std::span<T> row(Index r) const {
    return {data<T>() + r * cols(), static_cast<std::size_t>(cols())};
  }
};

/// Overwrites `to` with `from`, broadcast and converted, across devices too. If they overlap, it acts as if through a
/// temporary. A destination that overlaps itself is an error.
void assign(const Tensor& to, const Tensor& from, Location where = {});
void fill(const Tensor& to, double value, Location where = {});

inline Tensor empty(const Shape& shape, TensorOptions options = {}) { return Tensor::allocate(shape, options); }
Tensor full(const Shape& shape, double value, TensorOptions options = {});
inline Tensor zeros(const Shape& shape, TensorOptions options = {}) { return full(shape, 0, options); }
inline Tensor ones(const Shape& shape, TensorOptions options = {}) { return full(shape, 1, options); }

/// Copies `count` row-major elements from the host. Up to 8 MiB, it does not wait for the GPU.
Tensor from_host(const void* values, Index count, const Shape& shape, TensorOptions options);

/// A copy of a vector, array or span. The dtype is that of its elements.
template <class Values>
  requires requires(const Values& values) { std::data(values); }
Tensor tensor(const Values& values, const Shape& shape, Device device = Device::cpu) {
  using T = std::remove_cvref_t<decltype(*std::data(values))>;
  return from_host(std::data(values), std::ssize(values), shape, {dtype_of<T>(), device});
}
template <class T>
Tensor tensor(std::initializer_list<T> values, Device device = Device::cpu) {
  return tensor(values, {std::ssize(values)}, device);
}

/// A dense tensor over the host's own memory, with no copy; `view` gives it other strides. The memory must outlive
/// every view of it and all work queued on them. `owner` is dropped with the last view, once that work is done. The
/// library writes to the memory only if told to, as by an optimiser or `assign`, and cannot see the host's writes: see
/// `mutable_data`.
Tensor borrow(void* data, const Shape& shape, TensorOptions options, std::shared_ptr<const void> owner = {});

/// The same for a vector, array or span, whose elements give the dtype.
template <class Values>
  requires requires(Values& values) { std::data(values); }
Tensor borrow(Values& values, const Shape& shape, Device device = Device::cpu) {
  using T = std::remove_reference_t<decltype(*std::data(values))>;
  static_assert(!std::is_const_v<T>, "borrow needs writable memory; tensor() copies from memory that is not");
  require(std::ssize(values) == shape.numel(), "borrow: the shape ", shape, " needs ", shape.numel(), " values, got ",
          std::size(values));
  return borrow(std::data(values), shape, {dtype_of<T>(), device});
}
template <class T, std::size_t N>
Tensor borrow(std::span<T, N>&& values, const Shape& shape, Device device = Device::cpu) {
  return borrow(values, shape, device);
}

/// Reads a tensor back without stalling the GPU: `get` waits only for the work queued before the constructor ran.
/// Above 8 MiB, the constructor does that waiting.
class Readback {
 public:
  explicit Readback(const Tensor& tensor);
  /// A dense CPU tensor.
  const Tensor& get();

 private:
  Tensor host_;
  std::function<void(void*)> finish_;
};

}  // namespace pb
