#include <pullback/lm/chat/chat.h>
#include <pullback/lm/chat/message_parts.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/unicode.h>

#include <algorithm>

namespace pb::lm {
namespace {

using namespace jinja;

constexpr std::size_t most_calls = 1024;

/// The first of `keys` that has a value, or else the first of them.
std::string_view key_among(const Value& message, std::initializer_list<std::string_view> keys) {
  const auto* found = std::ranges::find_if(keys, [&](auto key) { return !in_any_case(message, key).is_absent(); });
  return found == keys.end() ? *keys.begin() : *found;
}

/// Joining the parts of an answer would train one that Axolotl's flags leave out, and speak one of Gemini's thoughts.
void check_parts(const Value& content) {
  if (!content.is(Kind::list)) return;
  for (const Value& part : content.as_list()) {
    for (const char* key : {"train", "weight"}) {
      require<InputError>(as_flag(in_any_case(part, key)) != false, "the \"", key,
                          "\" of a part would leave it out, but a message is trained whole or not at all");
    }
    require<InputError>(!in_any_case(part, "thought").truthy(),
                        R"(a part is a "thought"; move its text to the message's "reasoning_content")");
  }
}

/// Whether the flags of OpenAI, ms-swift, Axolotl and torchtune leave a message to be trained.
bool flags_allow(const Value& message, bool from_assistant) {
  for (const char* key : {"train_detail", "training_detail"}) {
    require<InputError>(!in_any_case(message, key).truthy(), '"', key,
                        "\" would train part of a message, but one is trained whole or not at all; use \"train\"");
  }
  bool allowed = ascii_lower(in_any_case(message, "label").str()) != "false";  // other labels may be classes
  for (const std::string_view key : {"weight", "loss", "loss_mask", "loss_scale", "train", "training", "masked"}) {
    const Value value = in_any_case(message, key);
    if (value.is_absent()) continue;
    const std::optional<bool> flag = as_flag(value);
    require<InputError>(from_assistant || !key.starts_with("train") || flag != true, '"', key,
                        "\" is true, but only the assistant's messages can be trained; remove it");
    if (!flag && from_assistant) {
      fail<InputError>('"', key, "\" is ", excerpt(value.str()),
                       ", but a message is trained in full or not at all; write 0, 1, true or false");
    }
    allowed &= flag == (key != "masked");
  }
  return allowed && from_assistant;
}

Value with_calls(Members members, List calls) {
  if (!calls.empty()) members.emplace_back("tool_calls", Value(std::move(calls)));
  return Value(std::move(members));
}

Value parse_argument(std::string_view json, std::string_view name) { return decoded(Value(std::string(json)), name); }

}  // namespace

Chat::Chat(std::string_view messages, std::string_view tools, std::string_view variables) {
  if (!messages.empty()) add_messages(parse_argument(messages, "messages"));
  set_context(parse_argument(tools, "tools"), parse_argument(variables, "template variables"));
}

void Chat::add(std::string_view role, std::string_view content) {
  require<InputError>(valid_length(content) == content.size(), "message ", size() + 1, " is not UTF-8");
  add_messages(
      Value(List{Value(Members{{"role", Value(std::string(role))}, {"content", Value(std::string(content))}})}));
}

std::string_view Chat::role(std::size_t index) const {
  require(index < size(), "chat: there is no message ", index, " among ", size());
  return messages_[index].as_object()[0].second.as_string();
}

bool Chat::is_trained(std::size_t index) const { return role(index) == "assistant" && trained_[index]; }

Chat Chat::first(std::size_t count) const {
  Chat start = *this;
  start.messages_.resize(std::min(count, size()));
  start.trained_.resize(start.size());
  return start;
}

void Chat::add_messages(const Value& messages, bool trained) {
  if (!messages.is(Kind::list)) fail<InputError>("the messages must be a list, got ", messages.description());
  std::size_t number = size();
  for (const Value& message : messages.as_list()) {
    naming(text("message ", ++number), [&] { add_message(message, trained); });
  }
}

void Chat::add_message(const Value& message, bool trained) {
  const std::string_view role_key = key_among(message, {"role", "from"}),
                         content_key = key_among(message, {"content", "value", "parts"});
  Members members(1);
  for (const auto& [key, value] : message.as_object()) {
    // Tables give every message every key, but templates ask `'tool_calls' in message`.
    const std::string name = ascii_lower(key);
    const bool is_read = name == role_key || name == content_key || name == "tool_calls" || name == "function_call";
    if (!value.is_absent() && !is_read) members.emplace_back(key, value);
  }

  const std::string spelt = standard_role(in_any_case(message, role_key));
  const bool is_call = spelt == "tool_call";
  const std::string speaker = is_call ? "assistant" : spelt;
  trained &= flags_allow(message, speaker == "assistant");
  Value content = in_any_case(message, content_key);
  if (trained) check_parts(content);
  List calls = is_call ? function_calls(std::exchange(content, Value::none()), had_text_arguments_)
                       : standard_calls(in_any_case(message, "tool_calls"), had_text_arguments_);
  if (calls.empty()) calls = function_calls(in_any_case(message, "function_call"), had_text_arguments_);

  if (is_call && size() > 0 && role(size() - 1) == "assistant" && trained_.back() == trained) {
    // Nobody spoke in between, so this is more of the same turn.
    const List earlier = messages_.back()["tool_calls"].iterate();
    require<InputError>(earlier.size() < most_calls, "more than ", most_calls, " tool calls follow one another");
    calls.insert(calls.begin(), earlier.begin(), earlier.end());
    messages_.back() = with_calls(messages_.back().as_object(), std::move(calls));
    return;
  }
  if (calls.empty() || content.truthy()) {
    content = standard_content(content, speaker == "tool" || speaker == "ipython");
  } else if (!content.is(Kind::string)) {
    content = Value::none();
  }
  members[0] = {"role", Value(speaker)};
  members.emplace(members.begin() + 1, "content", content);
  messages_.push_back(with_calls(std::move(members), std::move(calls)));
  trained_.push_back(trained);
}

void Chat::set_context(const Value& tools, const Value& variables) {
  const Value list = decoded(tools, "tools"), object = decoded(variables, "the template variables");
  if (!list.is_absent() && !list.is(Kind::list)) fail<InputError>("the tools must be a list, got ", list.description());
  if (!object.is_absent() && !object.is(Kind::object)) {
    fail<InputError>("the template variables must be an object, got ", object.description());
  }
  tools_ = list.truthy() ? list : Value::none();
  variables_ = object;
}

}  // namespace pb::lm
