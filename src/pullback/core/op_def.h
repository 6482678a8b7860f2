// The op table: what the dispatcher, the checker and the registry know of an op, with its type erased.
#pragma once

#include <pullback/core/dims.h>
#include <pullback/core/field.h>
#include <pullback/core/samples.h>

#include <typeinfo>

namespace pb {

struct FieldDef : FieldSpec {
  std::string name;
  Pattern shape;
  std::ptrdiff_t offset = 0;
  bool is_list = false;
  int linked = -1;  ///< The index of the field that `link` names.
};

struct AttrDef {
  /// Stored as bool, int, Index, double, std::optional<double>, std::string, Shape, std::vector<Index>, or a one-byte
  /// `NamedEnum`.
  enum class Kind : std::uint8_t { boolean, int32, integer, real, optional_real, string, shape, integers, choice };
  std::string name;
  Kind kind = Kind::real;
  std::ptrdiff_t offset = 0;
  std::vector<const char*> choices;
};

enum class Pass : std::uint8_t { forward, vjp };
constexpr auto names_of(Pass /*tag*/) { return std::array{"forward", "vjp"}; }

struct OpDef {
  /// Each takes the op's struct, and is null if the op lacks that member.
  using Kernel = void (*)(void* op);
  struct Kernels {
    Kernel cpu = nullptr, cuda = nullptr, portable = nullptr;
  };

  const char* name = "";
  std::vector<FieldDef> fields;
  std::vector<AttrDef> attrs;
  Kernels forward, vjp;
  Kernel compose = nullptr;
  bool (*cuda_applies)(const void* op) = nullptr;
  void (*shapes)(const void* op, Dims& dims) = nullptr;
  void (*samples)(Samples& samples) = nullptr;
  bool native_fp32 = false, is_linear = false;

  void* (*clone)(const void* op) = nullptr;  ///< Of null: a default op.
  void (*destroy)(void* op) = nullptr;
  const std::type_info* type = nullptr;  ///< Of the struct; null without RTTI.

  /// Whether both describe one op. A shared object that hides its symbols has its own copy of each table.
  bool is(const OpDef& other) const { return this == &other || (type && other.type && *type == *other.type); }
  /// Whether a gradient can flow from some output to some input.
  bool differentiable() const;
};

/// One tensor of an op: a field, or an item of a list.
struct FieldRef {
  Field* field;
  const FieldDef* def;
  int item;  ///< -1 outside lists.

  Field& operator*() const { return *field; }
  Field* operator->() const { return field; }
  std::string name() const { return item < 0 ? def->name : text(def->name, '.', item); }
};

inline std::string to_string(const FieldRef& field) { return field.name(); }

/// Any op's struct, by reference.
class OpRef {
 public:
  OpRef(const OpDef& def, void* object) : def_(&def), object_(object) {}

  const OpDef& def() const { return *def_; }
  void* object() const { return object_; }

  /// Every tensor in the order of declaration, defined or not.
  std::vector<FieldRef> fields() const;
  /// The field at `index` in the table, which must not be a list.
  Field& field(int index) const;
  /// The defined tensors of one role.
  NamedTensors tensors(Role role) const;

  /// Sets an input or a `held` field. An unknown name is an error that lists the valid ones.
  void set(std::string_view name, Tensor tensor) const;
  /// Sets attributes from a JSON object. Unknown names and wrong types are errors that list the valid choices.
  void set_attrs(std::string_view json) const;
  /// Sets one attribute from a word of a sample: 0.1, true, half, or 2x3 or 0,2 for a list.
  void set_attr(std::string_view name, std::string_view word) const;
  /// All attributes, as a JSON object.
  std::string attrs() const;
  std::size_t attrs_hash() const;

 protected:
  const OpDef* def_;
  void* object_;
};

/// Any op's struct, by value.
class AnyOp : public OpRef {
 public:
  /// With default attributes and no tensors.
  explicit AnyOp(const OpDef& def) : OpRef(def, def.clone(nullptr)) {}
  explicit AnyOp(OpRef op) : OpRef(op.def(), op.def().clone(op.object())) {}
  AnyOp(const AnyOp& other) : AnyOp(static_cast<OpRef>(other)) {}
  AnyOp(AnyOp&& other) noexcept : OpRef(*other.def_, std::exchange(other.object_, nullptr)) {}
  AnyOp& operator=(AnyOp other) noexcept {
    std::swap(def_, other.def_);
    std::swap(object_, other.object_);
    return *this;
  }
  ~AnyOp() { def_->destroy(object_); }
};

}  // namespace pb
