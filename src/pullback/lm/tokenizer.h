// Text to tokens and back.
#pragma once

#include <pullback/core/dtype.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <vector>

namespace pb::lm {

using Token = std::int32_t;

/// What a text is, which decides how special tokens are treated.
enum class TextKind : unsigned char {
  whole,  ///< A document or a prompt: the post-processor puts its tokens round it, such as Llama's BOS.
  part,   ///< Text that continues other text: nothing is added, not even SentencePiece's leading space.
  chat,   ///< What a chat template wrote: as `bare`, and every tokenizer reads its special tokens in it.
  bare,   ///< A whole text without the post-processor's tokens, as with transformers' `add_special_tokens=False`.
};

/// Several threads may use one at a time.
class Tokenizer {
 public:
  virtual ~Tokenizer() = default;

  /// Tokens run from 0 to `size()` - 1.
  virtual Index size() const = 0;
  /// BOS, if there is one, and EOS. `decode` gives their spellings.
  virtual std::optional<Token> start_of_text() const { return std::nullopt; }
  virtual Token end_of_text() const = 0;

  std::vector<Token> encode(std::string_view text, TextKind kind = TextKind::whole) const {
    return encode_as(text, kind);
  }
  /// The bytes need not be whole UTF-8 characters: see `Utf8Stream`. A model often has more rows than its tokenizer
  /// has tokens, and those decode to nothing.
  virtual std::string decode(std::span<const Token> tokens) const = 0;
  /// The bytes that `tokens` add to a text that they continue. `decode` takes them for a text's start, where
  /// SentencePiece drops a space.
  virtual std::string decode_part(std::span<const Token> tokens) const { return decode(tokens); }
  /// What a checkpoint stores, and `parse_tokenizer` reads.
  virtual std::string definition() const = 0;

 private:
  virtual std::vector<Token> encode_as(std::string_view text, TextKind kind) const = 0;
};

/// One token for each byte, and three special ones, whose spellings stay text except in a `TextKind::chat`.
class ByteTokenizer : public Tokenizer {
 public:
  /// Spelt <|endoftext|>, <|im_start|> and <|im_end|>.
  static constexpr Token text_end = 256, turn_start = 257, turn_end = 258;

  Index size() const override { return turn_end + 1; }
  Token end_of_text() const override { return text_end; }
  std::string decode(std::span<const Token> tokens) const override;
  std::string definition() const override { return "bytes"; }

 private:
  std::vector<Token> encode_as(std::string_view text, TextKind kind) const override;
};

/// The BPE in a Hugging Face folder's tokenizer.json, with BOS and EOS from its tokenizer_config.json.
/// As in transformers, it reads added tokens in text of any kind. A file that it cannot follow exactly is an
/// `InputError` that names the feature, and so is encoding text that is not UTF-8.
std::shared_ptr<const Tokenizer> load_tokenizer(const std::filesystem::path& folder);

std::shared_ptr<const Tokenizer> parse_tokenizer(std::string_view definition);

}  // namespace pb::lm
