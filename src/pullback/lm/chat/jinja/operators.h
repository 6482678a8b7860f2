// Python's operators on values.
#pragma once

#include <pullback/lm/chat/jinja/builtins.h>

namespace pb::lm::jinja {

/// Arithmetic, a comparison, "in", "not in" or "~".
Value binary(std::string_view op, const Value& a, const Value& b, Budget& budget);
/// a < b, as an order to sort by.
bool less(const Value& a, const Value& b);

/// owner[key], or else the method of that name, or undefined.
Value item(const Value& owner, const Value& key, Budget& budget);
/// owner.key, which differs in that methods hide members.
Value attribute(const Value& owner, const Value& key, Budget& budget);
Value slice(const Value& owner, const Value& start, const Value& stop, const Value& step, Budget& budget);

}  // namespace pb::lm::jinja
