#include <pullback/lm/text/unicode.h>
#include <pullback/lm/tokenizer/bpe_tokenizer.h>
#include <pullback/lm/tokenizer/nfc.h>

#include <algorithm>

namespace pb::lm {
namespace {

void require_utf8(std::string_view text) {
  for (std::size_t at = 0; at < text.size();) {
    const Utf8Char c = first_char(text.substr(at));
    require<InputError>(c.status == Utf8Char::Status::valid, "encode: the text is not valid UTF-8 at byte ", at);
    at += c.bytes;
  }
}

void encode_piece(const BpeSteps& steps, std::string_view piece, std::vector<Token>& tokens) {
  if (!steps.whole_pieces.empty()) {
    if (const auto whole = steps.whole_pieces.find(std::string(piece)); whole != steps.whole_pieces.end()) {
      tokens.push_back(whole->second);
      return;
    }
  }
  std::vector<Token> symbols;
  symbols.reserve(piece.size());
  for (const unsigned char byte : piece) {
    if (const std::optional<Token> token = steps.bytes[byte]) symbols.push_back(*token);
  }
  steps.merges.apply(symbols);
  tokens.insert(tokens.end(), symbols.begin(), symbols.end());
}

void split_and_encode(const BpeSteps& steps, std::size_t stage, std::string_view text, std::vector<Token>& tokens) {
  if (stage == steps.splits.size()) {
    encode_piece(steps, text, tokens);
  } else {
    steps.splits[stage].split(text, [&](std::string_view piece) { split_and_encode(steps, stage + 1, piece, tokens); });
  }
}

}  // namespace

void AddedTokens::add(const std::string& spelling, Token token) {
  std::vector<Entry>& entries = by_first_byte_[static_cast<unsigned char>(spelling.at(0))];
  const auto longer = [&](const Entry& entry) { return entry.spelling.size() >= spelling.size(); };
  entries.insert(std::ranges::partition_point(entries, longer), {spelling, token});
}

void AddedTokens::cut(std::string_view text, std::vector<Token>& tokens,
                      const std::function<void(std::string_view)>& on_gap) const {
  for (std::size_t at = 0; at < text.size();) {
    const std::vector<Entry>& entries = by_first_byte_[static_cast<unsigned char>(text[at])];
    const auto found = std::ranges::find_if(entries, [&](auto& e) { return text.substr(at).starts_with(e.spelling); });
    if (found == entries.end()) {
      ++at;
      continue;
    }
    if (at > 0) on_gap(text.substr(0, at));
    tokens.push_back(found->token);
    text.remove_prefix(at + found->spelling.size());
    at = 0;
  }
  if (!text.empty()) on_gap(text);
}

std::vector<Token> BpeTokenizer::encode_as(std::string_view text, TextKind kind) const {
  require_utf8(text);
  const BpeSteps& steps = parts_.steps;
  std::vector<Token> tokens;
  if (kind == TextKind::whole) tokens = steps.before;
  steps.added.cut(text, tokens, [&](std::string_view gap) {
    steps.added_after_nfc.cut(steps.nfc ? std::string_view(nfc(gap)) : gap, tokens,
                              [&](std::string_view plain) { split_and_encode(steps, 0, plain, tokens); });
  });
  if (kind == TextKind::whole) tokens.insert(tokens.end(), steps.after.begin(), steps.after.end());
  return tokens;
}

std::string BpeTokenizer::decode(std::span<const Token> tokens) const {
  std::string bytes;
  for (const Token token : tokens) {
    require(token >= 0, "decode: the token ", token, " is negative");
    if (token < size()) bytes += parts_.spellings[token];
  }
  return bytes;
}

}  // namespace pb::lm
