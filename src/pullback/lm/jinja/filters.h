// The filters, tests and methods that templates may use.
#pragma once

#include <pullback/lm/jinja/value.h>

namespace pb::lm::jinja {

struct Builtin {
  std::string_view name;
  /// In Jinja's order.
  std::vector<std::string_view> parameters;
  /// There is an argument for each parameter: undefined, if the template gave none.
  Value (*call)(const Value& self, const List& arguments);
  bool iterates = false;  ///< Whether it takes a string apart into characters, which is slow.
};

/// Each throws for a name that it does not know.
const Builtin& find_filter(std::string_view name);
const Builtin& find_test(std::string_view name);
const Builtin& find_method(std::string_view name);

}  // namespace pb::lm::jinja
