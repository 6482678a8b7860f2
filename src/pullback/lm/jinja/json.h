// JSON text to values and back.
#pragma once

#include <pullback/lm/jinja/value.h>

#include <optional>

namespace pb::lm::jinja {

/// Objects keep the order of their keys. Bad text is an `InputError`.
Value parse_json(std::string_view json);

/// Python's `json.dumps` with `ensure_ascii=False`.
std::string dump_json(const Value& value, std::optional<std::size_t> indent = {});

}  // namespace pb::lm::jinja
