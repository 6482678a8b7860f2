// BPE over bytes, as in GPT-2, or over characters, as in SentencePiece: the steps that a tokenizer.json describes.
#pragma once

#include <pullback/lm/tokenizer/added_tokens.h>
#include <pullback/lm/tokenizer/merges.h>
#include <pullback/lm/tokenizer/pattern.h>

#include <array>

namespace pb::lm {

/// `text` with `to` in place of each `from`, which must not be empty.
std::string replaced(std::string_view text, std::string_view from, std::string_view to);

struct Normalizer {
  enum class Kind : unsigned char { nfc, prepend, replace };

  Kind kind;
  std::string content{}, pattern{};  ///< What is written, and what it replaces.
};

/// Writes `replacement` for each space, and puts one before a stretch of text that does not start with one.
struct Metaspace {
  enum class Prepend : unsigned char { never, first, always };

  std::string replacement;
  Prepend prepend;
};

/// In the order in which encoding uses them.
struct BpeSteps {
  /// A text that `continues` another gets nothing before it.
  std::string normalized(std::string_view text, bool continues = false) const;

  AddedTokens added;
  std::vector<Normalizer> normalizers;
  AddedTokens added_after_normalizers;
  std::optional<Metaspace> metaspace;
  std::vector<Pattern> splits;                          ///< Each divides the pieces of the one before.
  std::unordered_map<std::string, Token> whole_pieces;  ///< Those that skip the merges.
  std::unordered_map<char32_t, Token> characters;       ///< Any other falls back on its bytes.
  std::array<std::optional<Token>, 256> bytes;          ///< A byte with no token is dropped.
  Merges merges;
  std::vector<Token> before, after;  ///< Round a whole text.
};

class BpeTokenizer : public Tokenizer {
 public:
  /// What decoding drops from the start of a text.
  enum class Strip : unsigned char { nothing, one_space, spaces_of_first_token };
  struct Parts {
    BpeSteps steps;
    std::vector<std::string> spellings;  ///< The bytes of each token.
    Strip strip = Strip::nothing;
    std::optional<Token> start;
    Token end = 0;
    std::string definition;
  };
  explicit BpeTokenizer(Parts parts) : parts_(std::move(parts)) {}

  Index size() const override { return std::ssize(parts_.spellings); }
  std::optional<Token> start_of_text() const override { return parts_.start; }
  Token end_of_text() const override { return parts_.end; }
  std::string decode(std::span<const Token> tokens) const override;
  std::string decode_part(std::span<const Token> tokens) const override;
  std::string definition() const override { return parts_.definition; }

 private:
  std::vector<Token> encode_as(std::string_view text, TextKind kind) const override;

  Parts parts_;
};

}  // namespace pb::lm
