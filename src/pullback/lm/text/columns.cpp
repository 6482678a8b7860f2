#include <pullback/core/error.h>
#include <pullback/lm/text/columns.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>
#include <vector>

namespace pb::lm {
namespace {

struct PartKeys {
  std::string_view name;
  std::vector<std::string_view> keys;
};

/// In the order of `Part`.
const std::vector<PartKeys>& parts() {
  static const std::vector<PartKeys> all{
      {"messages", {"messages", "conversations", "conversation", "contents"}},
      {"user", {"instruction", "question", "query", "problem", "prompt", "input", "inputs", "user", "human"}},
      {"assistant", {"output", "completion", "response", "answer", "solution", "targets", "assistant"}},
      {"prompt", {}},
      {"completion", {}},
      {"text", {"text", "content"}},
      {"context", {"question", "query", "problem", "input", "context"}},
      {"system", {"system", "system_prompt", "system_message", "system_instruction", "systeminstruction"}},
      {"history", {"history"}},
      {"tools", {"tools", "functions"}},
      {"label", {"label", "kto_tag"}}};
  return all;
}

}  // namespace

std::string key_name(std::string_view key) { return jinja::ascii_lower(jinja::strip_left(jinja::strip_right(key))); }

std::span<const std::string_view> usual_keys(Part part) { return parts()[static_cast<std::size_t>(part)].keys; }

Columns::Columns(std::string_view choices) {
  while (!choices.empty()) {
    const std::string_view choice = choices.substr(0, choices.find(','));
    choices.remove_prefix(std::min(choice.size() + 1, choices.size()));
    const std::size_t equals = choice.find('=');
    const auto part = std::ranges::find(parts(), key_name(choice.substr(0, equals)), &PartKeys::name);
    if (equals == std::string_view::npos || part == parts().end()) {
      std::vector<std::string_view> names;
      for (const PartKeys& known : parts()) names.push_back(known.name);
      fail<InputError>("--columns takes PART=KEY, as in user=body,assistant=reply; got ", jinja::excerpt(choice),
                       "\n  the parts are ", comma_separated(names));
    }
    const std::string key = key_name(choice.substr(equals + 1));
    require<InputError>(key.empty() || !is_chosen(key), "--columns names the key ", key, " twice");
    require<InputError>(chosen_.emplace(static_cast<Part>(part - parts().begin()), key).second, "--columns names ",
                        part->name, " twice");
  }
  const auto has = [&](Part part) { return chosen_.contains(part) && !chosen_.at(part).empty(); };
  const bool templated = has(Part::messages) || has(Part::user) || has(Part::assistant),
             plain = has(Part::prompt) || has(Part::completion);
  require<InputError>(templated + plain + has(Part::text) <= 1 && !(has(Part::messages) && has(Part::user)),
                      "--columns mixes two forms: name messages, user and assistant, prompt and completion, or text");
}

bool Columns::is_chosen(std::string_view key) const {
  return !key.empty() && std::ranges::any_of(chosen_, [&](const auto& choice) { return choice.second == key; });
}

bool Columns::knows(std::string_view key) const {
  const auto has_key = [&](Part part) { return std::ranges::count(usual_keys(part), key) > 0; };
  return is_chosen(key) || has_key(Part::messages) || has_key(Part::user) || has_key(Part::assistant) ||
         has_key(Part::text);
}

}  // namespace pb::lm
