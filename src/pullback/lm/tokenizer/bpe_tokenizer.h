// Byte-level BPE: the steps that a tokenizer.json describes.
#pragma once

#include <pullback/lm/tokenizer/merges.h>
#include <pullback/lm/tokenizer/pattern.h>

#include <array>

namespace pb::lm {

/// Spellings that become one token wherever they stand.
class AddedTokens {
 public:
  void add(const std::string& spelling, Token token);
  /// Appends the tokens found in `text`, leftmost and then longest, and calls `on_gap` for the text between them.
  void cut(std::string_view text, std::vector<Token>& tokens,
           const std::function<void(std::string_view)>& on_gap) const;

 private:
  struct Entry {
    std::string spelling;
    Token token;
  };
  std::array<std::vector<Entry>, 256> by_first_byte_;  // longest first
};

/// In the order in which encoding uses them.
struct BpeSteps {
  AddedTokens added;
  bool nfc = false;
  AddedTokens added_after_nfc;
  std::vector<Pattern> splits;                          ///< Each divides the pieces of the one before.
  std::unordered_map<std::string, Token> whole_pieces;  ///< Those that skip the merges.
  std::array<std::optional<Token>, 256> bytes;          ///< A byte with no token is dropped.
  Merges merges;
  std::vector<Token> before, after;  ///< Round a whole text.
};

class BpeTokenizer : public Tokenizer {
 public:
  struct Parts {
    BpeSteps steps;
    std::vector<std::string> spellings;  ///< The bytes of each token.
    std::optional<Token> start;
    Token end = 0;
    std::string definition;
  };
  explicit BpeTokenizer(Parts parts) : parts_(std::move(parts)) {}

  Index size() const override { return std::ssize(parts_.spellings); }
  std::optional<Token> start_of_text() const override { return parts_.start; }
  Token end_of_text() const override { return parts_.end; }
  std::string decode(std::span<const Token> tokens) const override;
  std::string definition() const override { return parts_.definition; }

 private:
  std::vector<Token> encode_as(std::string_view text, TextKind kind) const override;

  Parts parts_;
};

}  // namespace pb::lm
