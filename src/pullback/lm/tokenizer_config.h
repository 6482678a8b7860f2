// What a folder says about its tokenizer outside tokenizer.json.
#pragma once

#include <pullback/lm/jinja/value.h>

#include <filesystem>
#include <optional>

namespace pb::lm {

/// tokenizer_config.json, and the older special_tokens_map.json and added_tokens.json, combined as in transformers.
/// Any of them may be absent. One that is malformed is an `InputError` that names it.
struct TokenizerConfig {
  struct AddedToken {
    std::string content;
    std::optional<std::int64_t> id{};
    bool normalized = false;
    bool overrides = false;             ///< Otherwise it counts only if tokenizer.json does not add the same content.
    const char* unsupported = nullptr;  ///< An option of its own that is set, such as "lstrip".
  };

  explicit TokenizerConfig(const std::filesystem::path& folder);

  std::filesystem::path path;     ///< Of tokenizer_config.json,
  jinja::Value settings;          ///< and what it holds.
  jinja::Members named;           ///< "eos_token" and the like: a spelling, or null to say that there is none.
  std::vector<AddedToken> added;  ///< Those with ids, in their order; then the special tokens.
};

}  // namespace pb::lm
