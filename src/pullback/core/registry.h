// Ops by name.
#pragma once

#include <pullback/core/op.h>

namespace pb {

class Registry {
 public:
  /// Adding an op twice is harmless; two ops with one name are an error.
  void add(const OpDef& def);
  template <class Op>
  void add() {
    add(op_def<Op>());
  }

  /// An unknown name is an error that lists the known ones.
  const OpDef& at(std::string_view name) const;
  bool contains(std::string_view name) const { return ops_.contains(name); }
  /// In alphabetical order.
  std::vector<const OpDef*> ops() const;

 private:
  std::map<std::string, const OpDef*, std::less<>> ops_;
};

/// Adds the library's own ops. CMake writes it from the headers in ops/.
void add_builtin_ops(Registry& registry);

inline Registry builtin_ops() {
  Registry registry;
  add_builtin_ops(registry);
  return registry;
}

}  // namespace pb
