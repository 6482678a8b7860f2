#include <pullback/lm/jinja/json.h>
#include <pullback/lm/naming.h>
#include <pullback/lm/prompt.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/unicode.h>

namespace pb::lm {
namespace {

using namespace jinja;

Value message(const char* role, const std::string& content) {
  require<InputError>(valid_utf8(content) == content, "the ", role, " message is not UTF-8");
  return Value(Members{{"role", Value(std::string(role))}, {"content", Value(content)}});
}

}  // namespace

Chat make_chat(const ChatRequest& request) {
  List messages;
  std::string tools;
  Members variables;
  if (request.messages) {
    const std::string json = read_text(*request.messages, max_bytes);
    try {
      const Value all = parse_json(json);
      const auto field = [&](std::string_view name) { return in_any_case(all, name); };
      const Value list =
          all.is(Kind::object) ? field(field("messages").is_absent() ? "conversations" : "messages") : all;
      require<InputError>(list.is(Kind::list), "expected a list of messages, or an object with \"messages\"");
      if (!field("tools").is_absent()) tools = dump_json(field("tools"));
      const Chat alone(dump_json(list), tools);  // so that errors count the messages as the file does
      const bool has_system = alone.size() > 0 && alone.role(0) == "system";
      require<InputError>(!request.system || !has_system, "it has a system message already; leave out --system");
      messages = list.as_list();
      if (field("system").truthy() && !request.system && !has_system) {
        const Value system(Members{{"role", Value(std::string("system"))}, {"content", field("system")}});
        naming("\"system\"", [&] { return Chat(dump_json(Value(List{system}))); });
        messages.insert(messages.begin(), system);
      }
      if (const Value given = field("chat_template_kwargs"); !given.is_absent()) {
        variables = naming("\"chat_template_kwargs\"", [&] { return given.as_object(); });
      }
    } catch (InputError& error) {
      error.wrap(request.messages->string() + ": ");
      throw;
    }
  }
  if (request.prompt) messages.push_back(message("user", *request.prompt));
  require<InputError>(!messages.empty(),
                      "there is nothing to answer: give --prompt or --messages, or --raw for plain text");
  if (request.system) messages.insert(messages.begin(), message("system", *request.system));
  if (request.variables && !request.variables->empty()) {
    const Chat checked("", "", *request.variables);
    if (const Value given = parse_json(*request.variables); !given.is_absent()) {
      variables.insert(variables.end(), given.as_object().begin(), given.as_object().end());
    }
  }
  return Chat(dump_json(Value(std::move(messages))), tools, dump_json(Value(std::move(variables))));
}

std::optional<Token> end_of_turn(const ChatTemplate& chat_template, const Tokenizer& tokenizer) {
  Chat chat;
  chat.add("user", "a");
  chat.add("assistant", "b");
  try {
    const Example example = chat_examples(chat, chat_template, tokenizer).back();
    const auto last = std::find(example.trained.rbegin(), example.trained.rend(), true);
    if (last == example.trained.rend()) return std::nullopt;
    const Token token = example.ids[example.trained.rend() - last - 1];
    const std::string spelling = tokenizer.decode({&token, 1});
    const bool is_marker = spelling.size() > 2 && spelling.starts_with('<') && spelling.ends_with('>');
    return is_marker ? std::optional(token) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;  // the template does not take so plain a chat, but may take the user's
  }
}

}  // namespace pb::lm
