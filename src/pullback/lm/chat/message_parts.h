// The parts of a message, from the spellings in which data sets have them to the one that templates expect.
#pragma once

#include <pullback/lm/text/value.h>

#include <optional>

namespace pb::lm {

/// Tables hold lists and objects as JSON text, which this parses. Blank text is absent. `name` opens the errors.
jinja::Value decoded(const jinja::Value& value, std::string_view name);

/// Booleans, 0 and 1, and these as text in any case. Nothing for any other value.
std::optional<bool> as_flag(const jinja::Value& value);

/// "system", "user", "assistant", "tool" or "ipython"; or "tool_call", for a message whose content is a call.
std::string standard_role(const jinja::Value& role);

/// A string, from a string or a list of text parts. A tool's result may be any JSON.
jinja::Value standard_content(const jinja::Value& content, bool from_tool);

/// One call or a list of them, with the arguments of each as an object. It sets `had_text` if some were JSON text.
jinja::List standard_calls(const jinja::Value& calls, bool& had_text);
/// The same for the older `{"name": ..., "arguments": ...}`, which becomes `{"type": "function", "function": {...}}`.
jinja::List function_calls(const jinja::Value& calls, bool& had_text);

/// From a list that may hold bare functions. Each is `{"type": "function", "function": {...}}`.
jinja::Value standard_tools(const jinja::Value& tools);

}  // namespace pb::lm
