// A chat in one of the spellings that templates expect.
#pragma once

#include <pullback/lm/chat/chat_template.h>
#include <pullback/lm/chat/jinja/output.h>
#include <pullback/lm/chat/tagged_message.h>

namespace pb::lm {

/// Templates disagree on these, and fail or drop the message if they meet another.
struct Spelling {
  enum class NoContent : unsigned char { absent, empty, null };

  NoContent no_content = NoContent::absent;  ///< Beside tool calls.
  bool text_arguments = false;               ///< A call's arguments are JSON text.
  bool parts = false;                        ///< Content is a list of parts, as for models that take images.
};

class SpeltChat {
 public:
  /// Those that make a difference to `chat`. The first is that of transformers.
  static std::vector<Spelling> spellings(const Chat& chat);
  /// Whether `chat` offers tools, but its first prompt is the same without them.
  static bool drops_tools(const Chat& chat, const ChatTemplate& chat_template);

  SpeltChat(const Chat& chat, const ChatTemplate& chat_template, Spelling spelling);

  /// The messages, as transformers passes them and with their tags.
  const jinja::Value& plain(std::size_t index) const { return inputs_.messages[index]; }
  const TaggedMessage& tagged(std::size_t index) const { return tagged_[index]; }

  /// Renders these messages in place of the chat's.
  jinja::Rendering render(jinja::List messages, bool add_generation_prompt) const;
  /// The tags in a rendering of tagged messages. It is an `InputError` if the template printed as Python's data what
  /// it was meant to take apart.
  Tags find_tags(const jinja::List& messages, bool add_generation_prompt) const;

 private:
  jinja::Value spell(const jinja::Value& message, bool probing) const;

  const ChatTemplate& template_;
  Spelling spelling_;
  ChatTemplate::Inputs inputs_;
  std::vector<TaggedMessage> tagged_;
};

}  // namespace pb::lm
