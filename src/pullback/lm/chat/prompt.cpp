#include <pullback/lm/chat/chat_passages.h>
#include <pullback/lm/chat/spelt_chat.h>
#include <pullback/lm/prompt.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/text_files.h>

#include <algorithm>

namespace pb::lm {
namespace {

using namespace jinja;

Value message(const char* role, const std::string& content) {
  require<InputError>(valid_utf8(content) == content, "the ", role, " message is not UTF-8");
  return Value(Members{{"role", Value(std::string(role))}, {"content", Value(content)}});
}

/// The markers of a plain exchange, and the one that ends the assistant's turn, if any does.
struct Markers {
  std::vector<std::string> all;
  std::string ending;
};

Markers find_markers(const ChatTemplate& chat_template) {
  Chat chat;
  chat.add("user", "a");
  chat.add("assistant", "b");
  Passages passages;
  try {
    passages = find_passages(chat, chat_template, [](std::string_view all) { return all.size(); });
  } catch (const InputError&) {
    return {};  // the template does not take so plain a chat, but may take the user's
  }
  Markers found;
  for (const Passage& passage : passages.items) {
    const std::string_view all = passage.text;
    const std::size_t end = strip_right(all.substr(0, passage.trained.back().end)).size();
    for (std::size_t at = 0; at < all.size(); ++at) {
      const std::string marker(all.substr(at, marker_size(all.substr(at))));
      if (marker.empty()) continue;
      if (at + marker.size() == end) found.ending = marker;
      if (found.all.size() < 16 && std::ranges::count(found.all, marker) == 0) found.all.push_back(marker);
    }
  }
  return found;
}

std::optional<Token> as_token(std::string_view marker, const Tokenizer& tokenizer) {
  const std::vector<Token> ids = tokenizer.encode(marker, TextKind::chat);
  return ids.size() == 1 ? std::optional(ids[0]) : std::nullopt;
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

std::string chat_prompt(const Chat& chat, const ChatTemplate& chat_template) {
  std::optional<std::string> incomplete;
  for (const Spelling spelling : SpeltChat::spellings(chat)) {
    const SpeltChat spelt(chat, chat_template, spelling);
    List plain, tagged;
    for (std::size_t i = 0; i < chat.size(); ++i) {
      plain.push_back(spelt.plain(i));
      tagged.push_back(spelt.tagged(i).value());
    }
    try {
      const Tags found = spelt.find_tags(tagged, true);
      std::size_t written = 0;
      while (written < chat.size() && !spelt.tagged(written).dropped(found, false)) ++written;
      if (written == chat.size()) return spelt.render(plain, true).text;
      if (!incomplete) incomplete = spelt.render(plain, true).text;
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): the next spelling may serve
    }
  }
  return incomplete ? *incomplete : chat_template.render(chat, true);
}

std::optional<std::string> check_markers(const ChatTemplate& chat_template, const Tokenizer& tokenizer, bool strict) {
  Markers markers = find_markers(chat_template);
  std::erase_if(markers.all, [&](const std::string& marker) { return as_token(marker, tokenizer).has_value(); });
  if (markers.all.empty()) return std::nullopt;
  const std::string lack =
      text(chat_template.stored().name, ": the tokenizer has no token for ", comma_separated(markers.all));
  if (markers.ending.empty() || as_token(markers.ending, tokenizer))
    return text("warning: ", lack, ", which the model will read as plain text");
  const std::string fault =
      text(lack, ", so nothing can stop the model at ", markers.ending,
           "\n  give a template that was written for this tokenizer, or end its turns with {{ eos_token }}");
  require<InputError>(!strict, fault);
  return "warning: " + fault;
}

std::optional<Token> end_of_turn(const ChatTemplate& chat_template, const Tokenizer& tokenizer) {
  return as_token(find_markers(chat_template).ending, tokenizer);
}

}  // namespace pb::lm
