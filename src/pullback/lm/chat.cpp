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

bool is_text_part(const Value& part) { return part["type"].str().ends_with("text") && part["text"].is(Kind::string); }

/// A tool's result may be any JSON. Everything else is text.
Value standard_content(const Value& content, bool from_tool) {
  const bool parts = content.is(Kind::list) && content.truthy();
  if (content.is(Kind::string)) return content;
  if (from_tool && !content.is_absent() && !(parts && std::ranges::all_of(content.as_list(), is_text_part))) {
    return content;
  }
  if (!parts) fail<InputError>("\"content\" (or \"value\") must be a string, got ", content.description());
  std::string joined;
  for (const Value& part : content.as_list()) {
    if (!part.is(Kind::string) && !is_text_part(part)) {
      fail<InputError>("only text is supported, but the content has a part of type ", excerpt(part["type"].str()));
    }
    joined += (part.is(Kind::string) ? part : part["text"]).as_string();
  }
  return Value(std::move(joined));
}

Value standard_message(const Value& message) {
  Value role, content;
  Members members(2);
  for (const auto& [key, value] : message.as_object()) {
    // Tables give every message every key, but templates ask `'tool_calls' in message`.
    if (value.is_absent() || (key == "tool_calls" && !value.truthy())) continue;
    const std::string name = ascii_lower(key);
    if (name == "role" || (name == "from" && message["role"].is_absent())) {
      role = value;
    } else if (name == "content" || (name == "value" && message["content"].is_absent())) {
      content = value;
    } else {
      members.emplace_back(key, value);
    }
  }
  role = standard_role(role);
  if (message["tool_calls"].truthy() && !content.truthy()) content = Value(std::string());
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
