#include <pullback/lm/tokenizer.h>

namespace pb::lm {

std::vector<Token> ByteTokenizer::encode(std::string_view text) const {
  const auto* bytes = reinterpret_cast<const unsigned char*>(text.data());
  return {bytes, bytes + text.size()};
}

std::string ByteTokenizer::decode(std::span<const Token> tokens) const {
  constexpr std::array spellings{"<|endoftext|>", "<|im_start|>", "<|im_end|>"};
  std::string bytes;
  for (const Token token : tokens) {
    require(token >= 0 && token < size(), "decode: the token ", token, " is outside [0, ", size(), ")");
    if (token < text_end) {
      bytes += static_cast<char>(token);
    } else {
      bytes += spellings[token - text_end];
    }
  }
  return bytes;
}

std::shared_ptr<const Tokenizer> parse_tokenizer(std::string_view definition) {
  auto bytes = std::make_shared<ByteTokenizer>();
  require<InputError>(definition == bytes->definition(), "the tokenizer \"", definition.substr(0, 40), "\" is unknown");
  return bytes;
}

}  // namespace pb::lm
