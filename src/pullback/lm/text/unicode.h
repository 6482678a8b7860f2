// UTF-8, as far as reading and showing text needs it.
#pragma once

#include <string>
#include <string_view>

namespace pb::lm {

struct Utf8Char {
  static constexpr char32_t replacement = 0xFFFD;
  enum class Status : unsigned char { valid, invalid, incomplete };

  char32_t code = replacement;
  std::size_t bytes = 1;
  Status status = Status::invalid;  ///< Incomplete: the text ends inside a character that could still be valid.
};

/// The first character of `text`, which must not be empty.
Utf8Char first_char(std::string_view text);
void append_utf8(std::string& text, char32_t code);
/// The length of the longest start of `bytes` that is UTF-8.
std::size_t valid_length(std::string_view bytes);

/// Turns any bytes, as they arrive, into valid UTF-8. What is not valid becomes U+FFFD.
class Utf8Stream {
 public:
  /// The characters that `bytes` complete.
  std::string push(std::string_view bytes);
  std::string finish();

 private:
  std::string pending_;
};

std::string valid_utf8(std::string_view bytes);

}  // namespace pb::lm
