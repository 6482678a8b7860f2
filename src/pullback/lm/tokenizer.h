// Text to tokens and back.
#pragma once

#include <pullback/core/dtype.h>

#include <memory>
#include <span>
#include <vector>

namespace pb::lm {

using Token = std::int32_t;

class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  /// Tokens run from 0 to `size()` - 1.
  virtual Index size() const = 0;
  virtual Token end_of_text() const = 0;
  /// Plain text: a special token's spelling in it stays text.
  virtual std::vector<Token> encode(std::string_view text) const = 0;
  /// The bytes need not be whole UTF-8 characters: see `Utf8Stream`.
  virtual std::string decode(std::span<const Token> tokens) const = 0;
  /// What a checkpoint stores, and `parse_tokenizer` reads.
  virtual std::string definition() const = 0;
};

/// One token for each byte, and three special ones.
class ByteTokenizer : public Tokenizer {
 public:
  static constexpr Token text_end = 256, turn_start = 257, turn_end = 258;

  Index size() const override { return turn_end + 1; }
  Token end_of_text() const override { return text_end; }
  std::vector<Token> encode(std::string_view text) const override;
  std::string decode(std::span<const Token> tokens) const override;
  std::string definition() const override { return "bytes"; }
};

std::shared_ptr<const Tokenizer> parse_tokenizer(std::string_view definition);

}  // namespace pb::lm
