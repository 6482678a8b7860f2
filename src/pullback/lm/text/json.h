// JSON text to values and back.
#pragma once

#include <pullback/lm/text/json_text.h>
#include <pullback/lm/text/value.h>

#include <optional>

namespace pb::lm::jinja {

using lm::parse_json;

/// As `object[name]` for a `name` in lower case, but a key in another case stands in for a missing or null one.
Value in_any_case(const Value& object, std::string_view name);

/// Python's `json.dumps` with `ensure_ascii=False`.
std::string dump_json(const Value& value, std::optional<std::size_t> indent = {});

}  // namespace pb::lm::jinja
