#include <pullback/lm/tokenizer.h>

#include <algorithm>

namespace pb::lm {
namespace {

constexpr std::array<std::string_view, 3> spellings{"<|endoftext|>", "<|im_start|>", "<|im_end|>"};

}  // namespace

std::vector<Token> ByteTokenizer::encode_as(std::string_view text, TextKind kind) const {
  const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
  if (kind != TextKind::chat) return {bytes, bytes + text.size()};
  std::vector<Token> tokens;
  for (std::size_t at = 0; at < text.size();) {
    const auto* special = std::ranges::find_if(spellings, [&](auto word) { return text.substr(at).starts_with(word); });
    const bool plain = special == spellings.end();
    tokens.push_back(plain ? bytes[at] : text_end + static_cast<Token>(special - spellings.begin()));
    at += plain ? 1 : special->size();
  }
  return tokens;
}

std::string ByteTokenizer::decode(std::span<const Token> tokens) const {
  std::string bytes;
  for (const Token token : tokens) {
    require(token >= 0, "decode: the token ", token, " is negative");
    if (token < text_end) {
      bytes += static_cast<char>(token);
    } else if (token < size()) {
      bytes += spellings[token - text_end];
    }
  }
  return bytes;
}

}  // namespace pb::lm
