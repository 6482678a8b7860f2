// Holding an op's tensors to what its fields declare. Internal.
#pragma once

#include <pullback/core/op_def.h>

namespace pb::detail {

/// The sizes, dtype and device of one call.
class Signature {
 public:
  /// Throws unless the inputs agree with their declarations and with each other.
  Signature(OpRef op, std::span<const FieldRef> fields);

  /// The op's dtype and device.
  TensorOptions options() const { return options_; }
  /// What an output or `Aux` must be.
  Shape shape_of(const FieldDef& result) const { return result.shape.resolve(dims_); }
  TensorOptions options_of(const FieldDef& result) const;
  /// Throws unless a result that a kernel set, or a `held` one that was given, is just that.
  void check_result(const FieldRef& result) const;

 private:
  Dims dims_;
  TensorOptions options_;
};

}  // namespace pb::detail
