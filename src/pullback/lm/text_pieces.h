// Reading text a piece at a time, so that a file may be larger than memory.
#pragma once

#include <pullback/core/error.h>

#include <filesystem>
#include <functional>
#include <memory>
#include <string>

namespace pb::lm {

class InputFile;

/// Bytes that are binary, or of a format that is known not to be text.
class NotText : public InputError {
 public:
  using InputError::InputError;
};

/// `decode_text` for bytes that arrive in pieces. The first piece decides the encoding, so it should not be tiny.
class TextDecoder {
 public:
  /// The whole characters that `bytes` complete.
  std::string push(std::string_view bytes);
  /// After the last piece. It throws if that ended inside a character.
  void finish() const;

 private:
  std::string from_utf16(std::string& bytes);

  std::shared_ptr<void> utf16_;  // iconv's state, if the text is that
  std::string pending_;          // the start of a character
  std::size_t lines_ = 0;        // before that
  bool started_ = false, after_return_ = false;
};

/// Gives the next piece of a text, which is empty only at the end.
using TextSource = std::function<std::string()>;

/// Decodes the rest of `file`, which must outlive the result.
TextSource text_of(InputFile& file);

/// Takes the documents of a corpus in turn.
class DocumentSink {
 public:
  virtual ~DocumentSink() = default;
  /// More of the current document.
  virtual void add(std::string_view text) = 0;
  virtual void end_document() = 0;

  /// All of `text` as one document. False, and nothing is added, if it is empty.
  bool add_document(const TextSource& text);
};

}  // namespace pb::lm
