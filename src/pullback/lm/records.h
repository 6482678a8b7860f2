// Fine-tuning data, read from JSON Lines.
#pragma once

#include <pullback/lm/chat.h>

#include <filesystem>
#include <optional>

namespace pb::lm {

/// One line of the file: a chat, or plain text that no template touches.
struct Record {
  std::size_t line = 0;  ///< Where it starts, counted from 1.
  std::optional<Chat> chat{};
  std::string prompt{}, completion{};  ///< The `text` form is a completion with no prompt.
};

struct Records {
  std::string source;  ///< Stands for the file in errors.
  std::vector<Record> items;

  /// Whether a chat template is needed.
  bool has_chats() const;
};

/// Reads the five forms of docs/chats.md, from JSON Lines or a JSON array. It needs no model or tokenizer. Bad lines
/// are an `InputError` that lists the first few by number.
Records read_records(const std::filesystem::path& path);
/// The same for text from `decode_text`.
Records parse_records(std::string_view text, std::string source);

}  // namespace pb::lm
