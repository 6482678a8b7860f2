// A template's text to tokens.
#pragma once

#include <pullback/lm/text/value.h>

namespace pb::lm::jinja {

struct Lexeme {
  enum class Type : unsigned char { text, open_output, open_block, close, name, string, number, symbol, end };
  Type type;
  std::string spelling;  ///< For a string, with its escapes resolved.
  int line;
};

/// Applies whitespace control, `trim_blocks` and `lstrip_blocks`, and drops comments. The last lexeme is `end`.
std::vector<Lexeme> lex(std::string_view source);

}  // namespace pb::lm::jinja
