#include <pullback/lm/chat/chat_template.h>
#include <pullback/lm/chat/jinja/evaluator.h>
#include <pullback/lm/chat/jinja/formatting.h>
#include <pullback/lm/text/folders.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text_files.h>

#include <algorithm>
#include <array>
#include <ctime>
#include <utility>

namespace pb::lm {

namespace fs = std::filesystem;
using namespace jinja;

namespace {

/// The same for as long as the program runs.
const std::string& today() {
  static const std::string date = [] {
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    std::array<char, 32> spelling{};
    std::strftime(spelling.data(), spelling.size(), "%Y-%m-%d", localtime_r(&now, &local));
    return std::string(spelling.data());
  }();
  return date;
}

/// An editor's blank lines at the end would follow both the generation prompt and the answer. Jinja drops one newline
/// itself, so a source that has no more stays as it is.
std::string without_trailing_space(std::string source) {
  const std::string_view kept = strip_right(source), space = std::string_view(source).substr(kept.size());
  const bool ends_in_tag = kept.ends_with("%}") || kept.ends_with("}}") || kept.ends_with("#}");
  if (ends_in_tag && space != "\n" && space != "\r\n") source.resize(kept.size());
  return source;
}

/// Drops null members, and gives the reasoning both of the names that templates look for.
Value as_in_transformers(const Value& message) {
  const auto is_usual = [](const auto& member) {
    return (member.first == "role" || member.first == "content") && !member.second.is_absent();
  };
  if (std::ranges::all_of(message.as_object(), is_usual)) return message;
  Members members = message.as_object();
  std::erase_if(members, [](const auto& member) { return member.second.is_absent(); });
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    if (const Value reasoning = message[key]; !reasoning.is_absent()) {
      members.emplace(members.begin(), "thinking", reasoning);
      members.emplace_back("reasoning_content", reasoning);
      break;
    }
  }
  return Value(std::move(members));
}

}  // namespace

ChatTemplate::ChatTemplate(std::string source, std::string name)
    : ChatTemplate(StoredTemplate{std::move(source), std::move(name)}) {}

ChatTemplate::ChatTemplate(StoredTemplate stored) : stored_(std::move(stored)), date_(today()) {
  const std::string whole = std::exchange(stored_.source, without_trailing_space(stored_.source));
  trailing_space_ = whole.substr(stored_.source.size());
  root_ = std::make_shared<Node>(naming(stored_.name, [&] { return parse(stored_.source); }));
  if (const auto found = stored_.variants.find("tool_use"); found != stored_.variants.end()) {
    found->second = without_trailing_space(found->second);
    try {
      tool_use_ = std::make_shared<Node>(parse(found->second));
    } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): reported when a chat has tools
    }
  }
}

std::optional<ChatTemplate> ChatTemplate::from_folder(const fs::path& folder) {
  const std::optional<StoredTemplate> stored = StoredTemplate::read(folder);
  if (!stored) return std::nullopt;
  ChatTemplate found(*stored);  // NOLINT(bugprone-unchecked-optional-access)
  found.read_special_tokens(folder);
  return found;
}

ChatTemplate ChatTemplate::from_file(const fs::path& file, const fs::path& folder) {
  std::error_code ignored;
  const bool piped = fs::is_fifo(file, ignored) && file != folder / file.filename();  // as from a shell's <(...)
  ChatTemplate found(piped ? read_text(file, jinja::max_bytes) : read_description(file), file.string());
  require<InputError>(!strip_left(found.stored_.source).empty(), found.stored_.name, ": the template is empty");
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

bool ChatTemplate::reads_date() const {
  const auto reads = [](const std::string& source) { return source.find("strftime_now") != std::string::npos; };
  return reads(stored_.source) || std::ranges::any_of(stored_.variants, reads, &TemplateVariants::value_type::second);
}

void ChatTemplate::set_date(std::string date) {
  if (!date.empty()) format_date(date, "");
  date_ = std::move(date);
}

ChatTemplate ChatTemplate::as_released() const {
  ChatTemplate released = *this;
  released.root_ = std::make_shared<Node>(parse(stored_.source + trailing_space_));
  released.date_.clear();
  released.is_released_ = true;
  return released;
}

std::string ChatTemplate::render(const Chat& chat, bool add_generation_prompt) const {
  return render(is_released_ ? Inputs{chat.messages_, chat.tools_, chat.variables_} : inputs_of(chat),
                add_generation_prompt)
      .text;
}

ChatTemplate::Inputs ChatTemplate::inputs_of(const Chat& chat) {
  Inputs inputs{chat.messages_, chat.tools_, chat.variables_, chat.had_text_arguments_};
  for (Value& message : inputs.messages) message = as_in_transformers(message);
  return inputs;
}

Rendering ChatTemplate::render(const Inputs& inputs, bool add_generation_prompt) const {
  Members variables = special_tokens_;
  variables.emplace_back("tools", inputs.tools);
  variables.emplace_back("documents", Value::none());
  if (!inputs.variables.is_absent()) {
    for (const auto& variable : inputs.variables.as_object()) variables.push_back(variable);
  }
  variables.emplace_back("messages", Value(inputs.messages));
  variables.emplace_back("add_generation_prompt", Value::boolean(add_generation_prompt));
  const bool uses_tools = !inputs.tools.is_absent() && stored_.variants.contains("tool_use");
  return naming(uses_tools ? stored_.name + ": tool_use" : stored_.name, [&] {
    if (uses_tools && !tool_use_) parse(stored_.variants.at("tool_use"));
    return jinja::render(uses_tools ? *tool_use_ : *root_, variables, date_);
  });
}

}  // namespace pb::lm
