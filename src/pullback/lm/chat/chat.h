// A conversation, as chat templates expect it.
#pragma once

#include <pullback/lm/text/value.h>

namespace pb::lm {

/// Messages are taken as people write them (docs/records.md): roles in any case, ShareGPT's `from` and `value`, content
/// as a list of text parts, null fields, tool calls in their older spellings. Their further keys reach the template
/// unchanged. Anything unclear is an `InputError`.
class Chat {
 public:
  Chat() = default;
  /// From JSON text: a list of messages, a list of tools, and an object of further variables for the template.
  /// Empty text means none.
  explicit Chat(std::string_view messages, std::string_view tools = {}, std::string_view variables = {});

  /// Appends a message of plain text.
  void add(std::string_view role, std::string_view content);

  std::size_t size() const { return messages_.size(); }
  /// "system", "user", "assistant", "tool" or "ipython".
  std::string_view role(std::size_t index) const;
  /// True for the assistant's messages, unless a flag such as `"weight": 0`, or a place in a prompt, makes one context.
  bool is_trained(std::size_t index) const;
  /// The same chat, cut after `count` messages.
  Chat first(std::size_t count) const;

 private:
  friend class ChatTemplate;
  friend class RecordParser;
  friend class ReleasedParser;

  void add_messages(const jinja::Value& messages, bool trained = true);
  void add_message(const jinja::Value& message, bool trained);
  void set_context(const jinja::Value& tools, const jinja::Value& variables);

  jinja::List messages_;
  std::vector<bool> trained_;
  jinja::Value tools_ = jinja::Value::none(), variables_;
  bool had_text_arguments_ = false;  // some call's came as JSON text, which a template may expect back
};

}  // namespace pb::lm
