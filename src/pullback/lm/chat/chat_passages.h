// The texts that train a chat's turns.
#pragma once

#include <pullback/lm/chat/chat_template.h>

#include <functional>

namespace pb::lm {

struct Passage {
  /// Bytes of the text that the model must write for one message. A message may have several.
  struct Trained {
    std::size_t begin, end, message;
  };

  std::string text;
  std::vector<Trained> trained;
};

struct Passages {
  std::vector<Passage> items;
  bool is_complete = true;  ///< Whether no turn was passed over for starting too late.
};

/// Turns share a passage for as long as the template leaves the earlier ones as they were. `room` gives the bytes at
/// the start of a text that fit an example.
Passages find_passages(const Chat& chat, const ChatTemplate& chat_template,
                       const std::function<std::size_t(std::string_view)>& room);

}  // namespace pb::lm
