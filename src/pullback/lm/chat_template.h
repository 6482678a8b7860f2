// The Jinja template that turns a conversation into a model's text.
#pragma once

#include <pullback/lm/chat.h>
#include <pullback/lm/tokenizer.h>

#include <filesystem>
#include <optional>

namespace pb::lm {

namespace jinja {
struct Node;
}

/// Renders as transformers does. A construct that it does not know is an `InputError` with its name and line.
class ChatTemplate {
 public:
  /// `name` stands for the template in errors.
  explicit ChatTemplate(std::string source, std::string name = "chat template");

  /// A model's own template, from chat_template.jinja or else tokenizer_config.json. A base model may have none.
  static std::optional<ChatTemplate> from_folder(const std::filesystem::path& folder);
  /// A template of the user's, which sees the special tokens of the model in `folder`, if one is given.
  static ChatTemplate from_file(const std::filesystem::path& file, const std::filesystem::path& folder = {});
  /// ChatML, whose markers are the special tokens of `ByteTokenizer`.
  static ChatTemplate for_bytes();

  /// Defines `bos_token`, `eos_token` and the like from the tokenizer's files in `folder`, if it has any.
  void read_special_tokens(const std::filesystem::path& folder);
  /// `bos_token` and `eos_token` for a model with no such file.
  void take_special_tokens(const Tokenizer& tokenizer);

  /// With `add_generation_prompt`, the text ends where the assistant's next message starts.
  std::string render(const Chat& chat, bool add_generation_prompt) const;

  const std::string& source() const { return source_; }

 private:
  std::string source_, name_;
  std::shared_ptr<const jinja::Node> root_;
  jinja::Members special_tokens_;
  bool has_tool_variant_ = false;  // the model has another template, for chats with tools
};

}  // namespace pb::lm
