// The tokens of a growing text that no longer change, so that they need not be encoded again.
#pragma once

#include <pullback/lm/tokenizer.h>

namespace pb::lm {

/// Text shorter than this is not worth settling.
constexpr std::size_t least_to_settle = 8192;

/// The tokens of a text's first `bytes`. Those of the rest, encoded alone, follow them.
struct Settled {
  std::size_t bytes = 0;
  std::vector<Token> tokens;
};

/// Leaves a tail, whose tokens may change with what follows. The tail starts at the edge of a word, and only where
/// encoding it alone gives the tokens that it has after the text before it. Where there is no such place, it is all.
/// The tail of a `TextKind::bare` text is a `TextKind::part`.
Settled settle(const Tokenizer& tokenizer, std::string_view text, TextKind kind);

/// Encodes the renderings of one chat, each of which mostly starts with the one before.
class GrowingChat {
 public:
  explicit GrowingChat(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}
  std::vector<Token> encode(std::string_view text);

 private:
  const Tokenizer& tokenizer_;
  Settled settled_;
  std::string start_;  // what a text must start with, to have the settled tokens
};

}  // namespace pb::lm
