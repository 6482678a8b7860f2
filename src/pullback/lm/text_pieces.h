// Reading text a piece at a time, so that a file may be larger than memory.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace pb::lm {

/// `decode_text` for bytes that arrive in pieces. The first piece decides the encoding, so it should not be tiny.
class TextDecoder {
 public:
  /// The whole characters that `bytes` complete.
  std::string push(std::string_view bytes);
  /// After the last piece. It throws if what was dropped as half a character may as well be Latin-1.
  void finish() const;

 private:
  enum class Encoding : unsigned char { utf8, utf16_little, utf16_big };

  std::string from_utf16(std::string_view bytes);
  std::string clean(std::string_view utf8, bool first);

  std::optional<Encoding> encoding_;
  std::string pending_;                 // the start of a character
  std::size_t offset_ = 0, lines_ = 0;  // before that
  bool after_return_ = false, cut_at_start_ = false, beyond_ascii_ = false;
};

/// Gives `take` the text of one file, a piece at a time. Faults of the file name its path.
void decode_file(const std::filesystem::path& path, const std::function<void(std::string_view)>& take);

/// Takes the documents of a corpus in turn.
class DocumentSink {
 public:
  virtual ~DocumentSink() = default;
  /// More of the current document.
  virtual void add(std::string_view text) = 0;
  virtual void end_document() = 0;
  /// Forgets the current document, whose file has turned out not to be text.
  virtual void drop_document() = 0;
};

/// Reads what `read_corpus` does, and returns "path: why" for each file that it skips. A file or a folder under `path`
/// that is `left_out` is passed over.
std::vector<std::string> read_in_pieces(const std::filesystem::path& path, DocumentSink& sink,
                                        const std::filesystem::path& left_out = {});

}  // namespace pb::lm
