// The Jinja template that turns a conversation into a model's text.
#pragma once

#include <pullback/lm/chat/chat.h>
#include <pullback/lm/tokenizer.h>
#include <pullback/lm/tokenizer/tokenizer_config.h>

#include <filesystem>
#include <optional>

namespace pb::lm {

namespace jinja {
struct Node;
struct Rendering;
}  // namespace jinja

/// Renders as transformers does. A construct that it does not know is an `InputError` with its name and line.
class ChatTemplate {
 public:
  /// `name` stands for the template in errors. White space after the last tag is dropped.
  explicit ChatTemplate(std::string source, std::string name = "chat template");
  explicit ChatTemplate(StoredTemplate stored);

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

  /// Whether it calls `strftime_now`, which formats the start of `date()`. That is today, such as "2026-12-31", unless
  /// it is set. With an empty date, the function is undefined.
  bool reads_date() const;
  const std::string& date() const { return date_; }
  void set_date(std::string date);

  /// The template as runs of format 1 saw it, whose examples must stay the same: with the white space after its last
  /// tag, no date, and the messages as they are.
  ChatTemplate as_released() const;

  /// With `add_generation_prompt`, the text ends where the assistant's next message starts.
  std::string render(const Chat& chat, bool add_generation_prompt) const;

  const std::string& source() const { return stored_.source; }
  /// With its name and its variants.
  const StoredTemplate& stored() const { return stored_; }

 private:
  friend class SpeltChat;

  /// What transformers would pass to a template.
  struct Inputs {
    jinja::List messages;
    jinja::Value tools, variables;
    bool had_text_arguments = false;
  };
  static Inputs inputs_of(const Chat& chat);
  static bool has_tools(const Chat& chat) { return !chat.tools_.is_absent(); }
  jinja::Rendering render(const Inputs& inputs, bool add_generation_prompt) const;

  StoredTemplate stored_;
  std::string date_, trailing_space_;
  bool is_released_ = false;
  std::shared_ptr<const jinja::Node> root_, tool_use_;
  jinja::Members special_tokens_;
};

}  // namespace pb::lm
