#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/tokenizer/bpe_tokenizer.h>
#include <pullback/lm/tokenizer/nfc.h>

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
  while (!piece.empty()) {
    const Utf8Char c = first_char(piece);
    if (const auto known = steps.characters.find(c.code); known != steps.characters.end()) {
      symbols.push_back(known->second);
    } else {
      for (const unsigned char byte : piece.substr(0, c.bytes)) {
        if (const std::optional<Token> token = steps.bytes[byte]) symbols.push_back(*token);
      }
    }
    piece.remove_prefix(c.bytes);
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

/// Where a stretch of text between added tokens stands.
enum class Stretch : unsigned char { opens_text, continues_text, follows_token };

std::string with_metaspace(const Metaspace& metaspace, std::string_view text, Stretch stretch) {
  using Prepend = Metaspace::Prepend;
  std::string marked = replaced(text, " ", metaspace.replacement);
  const bool prepends = metaspace.prepend == Prepend::always
                            ? stretch != Stretch::continues_text
                            : metaspace.prepend == Prepend::first && stretch == Stretch::opens_text;
  if (prepends && !marked.starts_with(metaspace.replacement)) marked.insert(0, metaspace.replacement);
  return marked;
}

void encode_stretch(const BpeSteps& steps, std::string_view text, Stretch stretch, std::vector<Token>& tokens) {
  const std::string normal = steps.normalized(text, stretch == Stretch::continues_text);
  steps.added_after_normalizers.cut(normal, tokens, [&](std::string_view plain) {
    if (!steps.metaspace) return split_and_encode(steps, 0, plain, tokens);
    const Stretch inner = plain.data() == normal.data() ? stretch : Stretch::follows_token;
    split_and_encode(steps, 0, with_metaspace(*steps.metaspace, plain, inner), tokens);
  });
}

}  // namespace

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (std::size_t at = 0; (at = jinja::find_text(text, from)) != text.npos; text.remove_prefix(at + from.size())) {
    result.append(text.substr(0, at)).append(to);
  }
  return result.append(text);
}

std::string BpeSteps::normalized(std::string_view text, bool continues) const {
  std::string normal(text);
  for (const auto& [kind, content, pattern] : normalizers) {
    if (kind == Normalizer::Kind::nfc) normal = nfc(normal);
    if (kind == Normalizer::Kind::replace) normal = replaced(normal, pattern, content);
    if (kind == Normalizer::Kind::prepend && !continues && !normal.empty()) normal.insert(0, content);
  }
  return normal;
}

std::vector<Token> BpeTokenizer::encode_as(std::string_view text, TextKind kind) const {
  require_utf8(text);
  const BpeSteps& steps = parts_.steps;
  std::vector<Token> tokens;
  if (kind == TextKind::whole) tokens = steps.before;
  const Stretch first = kind == TextKind::part ? Stretch::continues_text : Stretch::opens_text;
  steps.added.cut(text, tokens, [&](std::string_view gap) {
    encode_stretch(steps, gap, gap.data() == text.data() ? first : Stretch::follows_token, tokens);
  });
  if (kind == TextKind::whole) tokens.insert(tokens.end(), steps.after.begin(), steps.after.end());
  return tokens;
}

std::string BpeTokenizer::decode(std::span<const Token> tokens) const {
  if (parts_.strip == Strip::spaces_of_first_token && !tokens.empty()) {
    return replaced(decode_part(tokens.first(1)), " ", "") + decode_part(tokens.subspan(1));
  }
  std::string bytes = decode_part(tokens);
  if (parts_.strip == Strip::one_space && bytes.starts_with(' ')) bytes.erase(0, 1);
  return bytes;
}

std::string BpeTokenizer::decode_part(std::span<const Token> tokens) const {
  std::string bytes;
  for (const Token token : tokens) {
    require(token >= 0, "decode: the token ", token, " is negative");
    if (token < size()) bytes += parts_.spellings[token];
  }
  return bytes;
}

}  // namespace pb::lm
