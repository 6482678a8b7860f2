// Python's ways to write values into text.
#pragma once

#include <pullback/lm/text/value.h>

namespace pb::lm::jinja {

/// `pattern % values`, with the conversions s, r, d, i and f.
Value percent_format(std::string_view pattern, const Value& values);
/// `pattern.format(...)`, with no format specifications.
Value brace_format(std::string_view pattern, const List& positional, const Value& named);

/// `json.dumps`, which is the `tojson` of transformers.
Value to_json(const Value& value, bool ensure_ascii, const Value& indent, const Value& separators, bool sort_keys);
/// One level of indentation, given as itself or as a number of spaces.
std::string indentation(const Value& width);

/// `value` as markup: unless it is that already, with entities for the characters that HTML reserves.
Value escape(const Value& value);

/// `strftime` at the start of a day such as "2026-12-31".
Value format_date(std::string_view date, const std::string& pattern);

}  // namespace pb::lm::jinja
