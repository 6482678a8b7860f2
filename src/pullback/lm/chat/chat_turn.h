// The text of one turn of a chat: the prompt that the model will see, and then what it must write.
#pragma once

#include <pullback/lm/chat/spelt_chat.h>

namespace pb::lm {

/// A part of a record that the template does not write.
class DroppedPart : public InputError {
 public:
  DroppedPart(std::size_t index, const std::string& what) : InputError(what), message(index) {}
  std::size_t message;
};

struct Turn {
  std::string text;
  std::vector<jinja::Span> trained{};
  /// The bytes of `text` that the chat must keep as it goes on, to hold this turn. Less than the end of `trained` where
  /// the template adds something, such as a second EOS, to the end of a whole chat.
  std::size_t lasting = 0;
};

/// `order` lists messages of the chat, and ends with the assistant's. Those from `order[fresh]` on must be written, or
/// it is a `DroppedPart`.
Turn find_turn(const SpeltChat& chat, std::span<const std::size_t> order, std::size_t fresh);

}  // namespace pb::lm
