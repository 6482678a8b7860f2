#include <pullback/lm/chat.h>
#include <pullback/lm/jinja/json.h>
#include <pullback/lm/jinja/strings.h>
#include <pullback/lm/naming.h>
#include <pullback/lm/unicode.h>

#include <algorithm>
#include <array>

namespace pb::lm {
namespace {

using namespace jinja;

/// Many templates pass over a role that they do not know, so a misspelt one would lose its message in silence.
Value standard_role(const Value& role) {
  constexpr std::array<std::pair<std::string_view, const char*>, 8> roles{{{"system", "system"},
                                                                           {"developer", "system"},
                                                                           {"user", "user"},
                                                                           {"human", "user"},
                                                                           {"assistant", "assistant"},
                                                                           {"gpt", "assistant"},
                                                                           {"tool", "tool"},
                                                                           {"ipython", "ipython"}}};
  if (!role.is(Kind::string)) fail<InputError>("\"role\" (or \"from\") must be a string, got ", role.description());
  const std::string name = ascii_lower(strip_left(strip_right(role.as_string())));
  for (const auto& [spelling, standard] : roles) {
    if (name == spelling) return Value(std::string(standard));
  }
  fail<InputError>("the role ", excerpt(role.as_string()), " is not system, user, assistant or tool");
}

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

/// A tool's result may be any JSON. Everything else is text.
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

Value standard_message(const Value& message) {
  const std::string_view role_key = in_any_case(message, "role").is_absent() ? "from" : "role";
  const std::string_view content_key = in_any_case(message, "content").is_absent() ? "value" : "content";
  Members members(2);
  for (const auto& [key, value] : message.as_object()) {
    // Tables give every message every key, but templates ask `'tool_calls' in message`.
    const std::string name = ascii_lower(key);
    if (value.is_absent() || name == role_key || name == content_key || name == "tool_calls") continue;
    members.emplace_back(key, value);
  }
  const Value role = standard_role(in_any_case(message, role_key));
  Value content = in_any_case(message, content_key);
  if (const Value calls = in_any_case(message, "tool_calls"); calls.truthy()) {
    members.emplace_back("tool_calls", calls);
    if (!content.truthy()) content = Value(std::string());
  }
  members[0] = {"role", role};
  members[1] = {"content", standard_content(content, role.as_string() == "tool" || role.as_string() == "ipython")};
  return Value(std::move(members));
}

Value parse_argument(std::string_view json, std::string_view name) {
  return json.empty() ? Value() : naming(name, [&] { return parse_json(json); });
}

}  // namespace

Chat::Chat(std::string_view messages, std::string_view tools, std::string_view variables) {
  if (!messages.empty()) add_messages(parse_argument(messages, "messages"));
  set_context(parse_argument(tools, "tools"), parse_argument(variables, "template variables"));
}

void Chat::add(std::string_view role, std::string_view content) {
  require<InputError>(valid_utf8(content) == content, "message ", size() + 1, " is not UTF-8");
  add_messages(
      Value(List{Value(Members{{"role", Value(std::string(role))}, {"content", Value(std::string(content))}})}));
}

std::string_view Chat::role(std::size_t index) const {
  require(index < size(), "chat: there is no message ", index, " among ", size());
  return messages_[index].as_object()[0].second.as_string();
}

Chat Chat::first(std::size_t count) const {
  Chat start = *this;
  start.messages_.resize(std::min(count, size()));
  return start;
}

void Chat::add_messages(const Value& messages) {
  if (!messages.is(Kind::list)) fail<InputError>("the messages must be a list, got ", messages.description());
  for (const Value& message : messages.as_list()) {
    messages_.push_back(naming(text("message ", size() + 1), [&] { return standard_message(message); }));
  }
}

void Chat::set_context(const Value& tools, const Value& variables) {
  // Tables hold the tools as JSON text, since their schemas differ from row to row.
  const Value list = tools.is(Kind::string) ? parse_argument(tools.as_string(), "tools") : tools;
  if (!list.is_absent() && !list.is(Kind::list)) fail<InputError>("the tools must be a list, got ", list.description());
  if (!variables.is_absent() && !variables.is(Kind::object)) {
    fail<InputError>("the template variables must be an object, got ", variables.description());
  }
  tools_ = list.truthy() ? list : Value::none();
  variables_ = variables;
}

}  // namespace pb::lm
