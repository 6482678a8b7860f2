// What a folder says about its tokenizer outside tokenizer.json.
#pragma once

#include <pullback/lm/text/value.h>

#include <filesystem>
#include <map>
#include <optional>

namespace pb::lm {

/// tokenizer_config.json, and the older special_tokens_map.json and added_tokens.json, combined as in transformers.
/// Any of them may be absent. One that is malformed is an `InputError` that names it.
struct TokenizerConfig {
  struct AddedToken {
    std::string content;
    std::optional<std::int64_t> id{};
    bool normalized = false;
    bool overrides = false;  ///< Otherwise it counts only if tokenizer.json does not add the same content.
    bool lstrip = false, rstrip = false, single_word = false;
  };

  explicit TokenizerConfig(const std::filesystem::path& folder);

  std::filesystem::path path;     ///< Of tokenizer_config.json,
  jinja::Value settings;          ///< and what it holds.
  jinja::Members named;           ///< "eos_token" and the like: a spelling, or null to say that there is none.
  std::vector<AddedToken> added;  ///< Those with ids, in their order; then the special tokens.
};

/// A model's further templates by name, such as "tool_use" for chats with tools.
using TemplateVariants = std::map<std::string, std::string>;

/// A folder's chat template, from chat_template.jinja or else tokenizer_config.json. It has not been parsed.
struct StoredTemplate {
  static std::optional<StoredTemplate> read(const std::filesystem::path& folder);
  /// From a file of any name that has the form of tokenizer_config.json.
  static std::optional<StoredTemplate> read_config(const std::filesystem::path& file);
  /// Whether `source` is the folder's own. One that cannot be read is not.
  static bool is_in(const std::filesystem::path& folder, std::string_view source);

  std::string source, name;
  TemplateVariants variants{};
};

/// Where a folder with a chat_template.jinja keeps its other templates.
inline constexpr const char* further_templates = "additional_chat_templates";

}  // namespace pb::lm
