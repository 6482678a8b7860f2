#include <pullback/lm/chat/message_parts.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>
#include <map>

namespace pb::lm {
namespace {

using namespace jinja;

std::string plain_word(std::string_view word) { return ascii_lower(strip_left(strip_right(word))); }

bool has_text_type(const Value& part) { return ascii_lower(in_any_case(part, "type").str()).ends_with("text"); }
bool is_text_part(const Value& part) { return has_text_type(part) && in_any_case(part, "text").is(Kind::string); }

std::string text_of_part(const Value& part) {
  if (part.is(Kind::string)) return part.as_string();
  const Value type = in_any_case(part, "type"), words = in_any_case(part, "text");
  if (!type.is_absent() && !has_text_type(part)) {
    fail<InputError>("only text is supported, but the content has a part of type ", excerpt(type.str()));
  }
  if (!words.is(Kind::string)) fail<InputError>("a part's \"text\" must be a string, got ", words.description());
  return words.as_string();
}

Value as_function(const Value& function) {
  return Value(Members{{"type", Value(std::string("function"))}, {"function", function}});
}

/// It keeps its shape, since templates differ in whether they look for the name under "function".
Value standard_call(const Value& call, bool& had_text) {
  if (!call.is(Kind::object)) return call;
  Members members;
  for (const auto& [key, value] : call.as_object()) {
    const std::string name = ascii_lower(key);
    if (value.is_absent()) continue;
    if (name == "function") {
      members.emplace_back(name, standard_call(value, had_text));
    } else if (name == "arguments") {
      const std::string place = "the arguments of " + excerpt(in_any_case(call, "name").str());
      had_text |= value.is(Kind::string);
      const Value arguments = decoded(decoded(value, place), place);  // some exporters encode them twice
      if (!arguments.is_absent()) members.emplace_back(name, arguments);
    } else {
      members.emplace_back(name == "name" ? name : key, value);
    }
  }
  Value standard(members);
  if (standard["name"].is_absent() || !standard["arguments"].is_absent() || !standard["function"].is_absent()) {
    return standard;
  }
  members.emplace_back("arguments", standard["parameters"].is_absent() ? Value(Members{}) : standard["parameters"]);
  return Value(std::move(members));
}

}  // namespace

Value decoded(const Value& value, std::string_view name) {
  if (!value.is(Kind::string)) return value;
  return strip_left(value.as_string()).empty() ? Value() : naming(name, [&] { return parse_json(value.as_string()); });
}

std::optional<bool> as_flag(const Value& value) {
  if (!value.is_number() && !value.is(Kind::string)) return std::nullopt;
  const std::string word = plain_word(value.str());
  if (word == "true" || word == "1" || word == "1.0") return true;
  if (word == "false" || word == "0" || word == "0.0") return false;
  return std::nullopt;
}

/// Many templates pass over a role that they do not know, so a misspelt one would lose its message in silence.
std::string standard_role(const Value& role) {
  static const std::map<std::string, const char*> roles{
      {"system", "system"},       {"developer", "system"},       {"user", "user"},
      {"human", "user"},          {"assistant", "assistant"},    {"gpt", "assistant"},
      {"chatgpt", "assistant"},   {"model", "assistant"},        {"bot", "assistant"},
      {"tool", "tool"},           {"function", "tool"},          {"observation", "tool"},
      {"tool_response", "tool"},  {"function_response", "tool"}, {"ipython", "ipython"},
      {"tool_call", "tool_call"}, {"function_call", "tool_call"}};
  if (!role.is(Kind::string)) fail<InputError>("\"role\" (or \"from\") must be a string, got ", role.description());
  std::string name = plain_word(role.as_string());
  std::ranges::replace(name, '-', '_');
  const auto found = roles.find(name);
  if (found == roles.end()) {
    fail<InputError>("the role ", excerpt(role.as_string()), " is not system, user, assistant or tool");
  }
  return found->second;
}

Value standard_content(const Value& content, bool from_tool) {
  const bool parts = content.is(Kind::list) && content.truthy();
  if (content.is(Kind::string)) return content;
  if (from_tool && !content.is_absent() && !(parts && std::ranges::all_of(content.as_list(), is_text_part))) {
    return content;
  }
  if (!parts) fail<InputError>("\"content\" (or \"value\") must be a string, got ", content.description());
  std::string joined;
  for (const Value& part : content.as_list()) joined += text_of_part(part);
  return Value(std::move(joined));
}

List standard_calls(const Value& calls, bool& had_text) {
  const Value all = decoded(calls, "the tool calls");
  if (!all.truthy()) return {};
  List standard = all.is(Kind::list) ? all.as_list() : List{all};
  for (Value& call : standard) call = standard_call(call, had_text);
  return standard;
}

List function_calls(const Value& calls, bool& had_text) {
  had_text |= calls.is(Kind::string);
  List all = standard_calls(calls, had_text);
  for (Value& call : all) {
    if (call["function"].is_absent()) call = as_function(call);
    require<InputError>(call["function"]["name"].is(Kind::string),
                        R"(a function call must be an object such as {"name": "f", "arguments": {}})");
  }
  return all;
}

Value standard_tools(const Value& tools) {
  if (!tools.is(Kind::list)) return tools;
  List all = tools.as_list();
  for (Value& tool : all) {
    if (tool["function"].is_absent() && tool["type"].is_absent() && !tool["name"].is_absent()) tool = as_function(tool);
  }
  return Value(std::move(all));
}

}  // namespace pb::lm
