// From a user's question to a chat model's prompt.
#pragma once

#include <pullback/lm/chat/chat_template.h>
#include <pullback/lm/tokenizer.h>

namespace pb::lm {

/// The parts of a conversation, in their order.
struct ChatRequest {
  std::optional<std::string> system{};
  /// A JSON file: a list of messages, or an object with `messages` and perhaps `system`, `tools` and
  /// `chat_template_kwargs`, which yield to the other members.
  std::optional<std::filesystem::path> messages{};
  std::optional<std::string> prompt{};     ///< A last message from the user.
  std::optional<std::string> variables{};  ///< For the template, as a JSON object.
};

/// It is an `InputError` if the result would have two system messages, or nothing to answer.
Chat make_chat(const ChatRequest& request);

/// The text after which the assistant answers. The messages are spelt as the template needs them (docs/chats.md).
std::string chat_prompt(const Chat& chat, const ChatTemplate& chat_template);

/// For a template that did not come with the model. It returns a warning if the template writes markers, such as
/// <|im_start|>, that are not tokens. If the assistant's turn ends in one, nothing could stop the model there, and
/// with `strict` that is an `InputError`.
std::optional<std::string> check_markers(const ChatTemplate& chat_template, const Tokenizer& tokenizer,
                                         bool strict = true);

/// The marker, such as <|im_end|>, with which the template closes the assistant's turn, if it is one token. A base
/// model that was tuned on chats learns to write it, though its folder does not list it as an EOS.
std::optional<Token> end_of_turn(const ChatTemplate& chat_template, const Tokenizer& tokenizer);

}  // namespace pb::lm
