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
  std::shared_ptr<const std::string> source{};
  bool is_row = false;  ///< Of a table, in which `line` counts rows.

  std::string file() const { return source ? *source : ""; }
  /// "FILE: line 3" or "FILE: row 3".
  std::string place() const { return text(source ? *source + ": " : "", is_row ? "row " : "line ", line); }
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
