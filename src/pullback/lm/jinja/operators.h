// Python's operators on values.
#pragma once

#include <pullback/lm/jinja/value.h>

namespace pb::lm::jinja {

/// Arithmetic, a comparison, "in" or "~".
Value binary(std::string_view op, const Value& a, const Value& b);

/// owner[key], or undefined.
Value item(const Value& owner, const Value& key);
/// owner.key, which differs in that an object's methods hide its members.
Value attribute(const Value& owner, const Value& key);
Value slice(const Value& owner, const Value& start, const Value& stop, const Value& step);

}  // namespace pb::lm::jinja
