// Data for training and scoring, from files of any format (docs/files.md) and records of any form (docs/records.md).
#pragma once

#include <pullback/lm/chat/chat.h>
#include <pullback/lm/chat/data_source.h>

#include <filesystem>
#include <optional>

namespace pb::lm {

class DocumentSink;

/// A line, a row or a whole text file: a chat, or plain text that no template touches.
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
  std::string source;  ///< Stands for all the files in errors.
  std::vector<Record> items;
  DataNotes notes{};

  /// Whether a chat template is needed.
  bool has_chats() const;
};

/// It needs no model or tokenizer. A text file is one record, or goes to `texts` if that is given. Bad records are an
/// `InputError` that lists the first few by number, and so is a path that gives nothing.
Records read_records(const DataSource& source, DocumentSink* texts = nullptr);
Records read_records(const std::filesystem::path& path);
/// The same for JSON from `decode_text`.
Records parse_records(std::string_view text, std::string source, const std::string& columns = {});

/// Gives `documents` each text file and the text of each record, and keeps none of them. A chat is an `InputError`.
DataNotes read_documents(const DataSource& source, DocumentSink& documents);

}  // namespace pb::lm
