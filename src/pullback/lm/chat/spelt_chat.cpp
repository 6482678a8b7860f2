#include <pullback/lm/chat/spelt_chat.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>

namespace pb::lm {
namespace {

using namespace jinja;

/// Given to a member of a content's part that no template has reason to print.
constexpr std::size_t stray_tag = 0;

Value with(const Value& object, const char* key, Value value) {
  Members members = object.as_object();
  members.emplace_back(key, std::move(value));
  return Value(std::move(members));
}

List calls_of(const Value& message) {
  return message["tool_calls"].is(Kind::list) ? message["tool_calls"].as_list() : List();
}

Value with_text_arguments(const Value& call) {
  if (call["function"].is(Kind::object)) return with(call, "function", with_text_arguments(call["function"]));
  return call["arguments"].is(Kind::object) ? with(call, "arguments", Value(dump_json(call["arguments"]))) : call;
}

}  // namespace

std::vector<Spelling> SpeltChat::spellings(const Chat& chat) {
  using enum Spelling::NoContent;
  const List messages = ChatTemplate::inputs_of(chat).messages;
  std::vector<Spelling> all{{}};
  if (std::ranges::any_of(messages, [](const Value& message) { return message["tool_calls"].truthy(); })) {
    all.insert(all.end(), {{absent, true}, {empty, false}, {empty, true}, {null, false}, {null, true}});
  }
  all.push_back({.parts = true});
  return all;
}

bool SpeltChat::drops_tools(const Chat& chat, const ChatTemplate& chat_template) {
  if (!ChatTemplate::has_tools(chat)) return false;
  ChatTemplate::Inputs inputs = ChatTemplate::inputs_of(chat);
  inputs.messages.erase(
      std::ranges::find(inputs.messages, "assistant", [](const Value& message) { return message["role"].str(); }),
      inputs.messages.end());
  try {
    const std::string with_tools = chat_template.render(inputs, true).text;
    inputs.tools = Value::none();
    return chat_template.render(inputs, true).text == with_tools;
  } catch (const InputError&) {
    return false;
  }
}

SpeltChat::SpeltChat(const Chat& chat, const ChatTemplate& chat_template, Spelling spelling)
    : template_(chat_template), spelling_(spelling), inputs_(ChatTemplate::inputs_of(chat)) {
  std::size_t next_tag = stray_tag + 1;
  for (const Value& message : inputs_.messages) tagged_.emplace_back(message, next_tag);
}

Value SpeltChat::spell(const Value& message, bool probing) const {
  using enum Spelling::NoContent;
  const Value content = message["content"];
  if (spelling_.parts && content.is(Kind::string)) {
    Members part{{"type", Value(std::string("text"))}, {"text", content}};
    if (probing) part.emplace_back("unused", Value(spell_tag(stray_tag)));
    return with(message, "content", Value(List{Value(std::move(part))}));
  }
  List calls = calls_of(message);
  if (calls.empty()) return message;
  Value spelt = message;
  if (spelling_.no_content != absent && !content.truthy()) {
    spelt = with(spelt, "content", spelling_.no_content == null ? Value::none() : Value(std::string()));
  }
  if (!spelling_.text_arguments) return spelt;
  for (Value& call : calls) call = with_text_arguments(call);
  return with(spelt, "tool_calls", Value(std::move(calls)));
}

Rendering SpeltChat::render(List messages, bool add_generation_prompt) const {
  for (Value& message : messages) message = spell(message, false);
  return template_.render({std::move(messages), inputs_.tools, inputs_.variables}, add_generation_prompt);
}

Tags SpeltChat::find_tags(const List& messages, bool add_generation_prompt) const {
  ChatTemplate::Inputs inputs{{}, inputs_.tools, inputs_.variables};
  Value arguments;
  for (const Value& message : messages) {
    for (const Value& call : calls_of(inputs.messages.emplace_back(spell(message, true)))) {
      if (const Value given = call["function"]["arguments"]; given.is(Kind::object) && given.truthy())
        arguments = given;
    }
  }
  const std::string rendered = template_.render(inputs, add_generation_prompt).text;
  const bool prints_arguments =
      inputs_.had_text_arguments && arguments.truthy() && find_text(rendered, arguments.str()) != rendered.npos;
  Tags found = tags_in(rendered);
  require<InputError>(!prints_arguments && !found.contains(stray_tag), template_.stored().name,
                      ": it writes a message as Python's data");
  return found;
}

}  // namespace pb::lm
