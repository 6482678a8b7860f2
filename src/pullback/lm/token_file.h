// The tokens of a corpus that may be larger than memory.
#pragma once

#include <pullback/core/scoped.h>
#include <pullback/lm/dataset.h>
#include <pullback/lm/text_pieces.h>

namespace pb::lm {

struct MappedTokens {
  std::span<const Token> tokens;
  std::shared_ptr<const void> mapping;  ///< Keeps them there.
};

/// Writes the stream that `tokenize` gives, a piece at a time, to a file in `folder`. The file has no name, so it goes
/// with its mapping or the process, however that ends. A text that starts with BOS gets no second one.
class TokenWriter final : public DocumentSink, Pinned {
 public:
  /// Text is encoded once `piece` bytes of it are waiting.
  TokenWriter(const Tokenizer& tokenizer, std::filesystem::path folder, std::size_t piece = std::size_t{1} << 18);
  ~TokenWriter() override;

  void add(std::string_view text) override;
  void end_document() override;
  /// A text that starts with BOS then gets another, as it did in version 0.1.
  void repeat_start() { repeats_start_ = true; }
  /// The documents that have ended.
  MappedTokens finish() const;

 private:
  TextKind waiting_kind() const { return written_ == document_start_ ? TextKind::bare : TextKind::part; }
  void encode_most();
  void write_text(std::span<const Token> tokens);
  void write(std::span<const Token> tokens);
  [[noreturn]] void fail_to(const char* verb) const;

  const Tokenizer& tokenizer_;
  std::filesystem::path folder_;
  std::vector<Token> before_, after_;  // round each document
  std::string waiting_;
  std::size_t piece_, due_;
  std::size_t written_ = 0, document_start_ = 0;  // in bytes
  int descriptor_ = -1;
  bool repeats_start_ = false;
};

/// A `TextDataset` that shares the mapping.
std::shared_ptr<const Dataset> cut_into_rows(MappedTokens stream, Index length);

}  // namespace pb::lm
