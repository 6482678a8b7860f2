#include <pullback/lm/chat_template.h>
#include <pullback/lm/jinja/evaluator.h>
#include <pullback/lm/jinja/strings.h>
#include <pullback/lm/json_text.h>
#include <pullback/lm/naming.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/tokenizer_config.h>

namespace pb::lm {

namespace fs = std::filesystem;
using namespace jinja;

ChatTemplate::ChatTemplate(std::string source, std::string name) : source_(std::move(source)), name_(std::move(name)) {
  root_ = std::make_shared<Node>(naming(name_, [&] { return parse(source_); }));
}

std::optional<ChatTemplate> ChatTemplate::from_folder(const fs::path& folder) {
  const std::optional<StoredTemplate> stored = StoredTemplate::read(folder);
  if (!stored) return std::nullopt;
  ChatTemplate found(stored->source, stored->name);
  found.read_special_tokens(folder);
  found.has_tool_variant_ = stored->has_tool_variant;
  return found;
}

ChatTemplate ChatTemplate::from_file(const fs::path& file, const fs::path& folder) {
  std::error_code ignored;
  const bool piped = fs::is_fifo(file, ignored) && file != folder / file.filename();  // as from a shell's <(...)
  ChatTemplate found(piped ? read_text(file, jinja::max_bytes) : read_description(file), file.string());
  require<InputError>(!strip_left(found.source_).empty(), found.name_, ": the template is empty");
  if (!folder.empty()) found.read_special_tokens(folder);
  return found;
}

ChatTemplate ChatTemplate::for_bytes() {
  return ChatTemplate(R"({% for message in messages %}
{% if message.tool_calls %}{{ raise_exception('it has no form for tool calls') }}{% endif %}
<|im_start|>{{ message.role }}
{{ message.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %})",
                      "the built-in chat template");
}

void ChatTemplate::read_special_tokens(const fs::path& folder) {
  special_tokens_ = TokenizerConfig(folder).named;
  std::erase_if(special_tokens_, [](const auto& token) { return token.second.is_absent(); });
}

void ChatTemplate::take_special_tokens(const Tokenizer& tokenizer) {
  const auto spelling = [&](Token token) { return Value(tokenizer.decode({&token, 1})); };
  special_tokens_ = {{"eos_token", spelling(tokenizer.end_of_text())}};
  if (const auto start = tokenizer.start_of_text()) special_tokens_.emplace_back("bos_token", spelling(*start));
}

std::string ChatTemplate::render(const Chat& chat, bool add_generation_prompt) const {
  require<InputError>(
      !has_tool_variant_ || chat.tools_.is_absent(), name_,
      ": a chat with tools needs the model's template named \"tool_use\"; give it with --chat-template");
  Members variables = special_tokens_;
  variables.emplace_back("tools", chat.tools_);
  variables.emplace_back("documents", Value::none());
  if (!chat.variables_.is_absent()) {
    for (const auto& variable : chat.variables_.as_object()) variables.push_back(variable);
  }
  variables.emplace_back("messages", Value(chat.messages_));
  variables.emplace_back("add_generation_prompt", Value::boolean(add_generation_prompt));
  return naming(name_, [&] { return jinja::render(*root_, variables); });
}

}  // namespace pb::lm
