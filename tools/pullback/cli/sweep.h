// The calls that `bench --sweep` times.
#pragma once

#include <pullback/core/op_def.h>

namespace pb::cli {

/// Values for one word of a spec, or for several that change together.
struct Sweep {
  std::vector<std::string> names, values;

  /// From "D=64,96,128", "K,V=32:256:32" (first, last and step), or a mix such as "T=1,64:256:64".
  static Sweep parse(const std::string& argument);
  /// One for each axis that `spec` names: from a quarter of its size to twice that, and the odd size below it.
  static std::vector<Sweep> around(const OpDef& def, const std::string& spec);

  std::string label() const;  ///< "K,V"
  /// `spec`, with `value` for each of the names.
  std::string applied(const std::string& spec, const std::string& value) const;
};

}  // namespace pb::cli
