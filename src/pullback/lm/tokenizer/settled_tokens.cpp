#include <pullback/lm/tokenizer/settled_tokens.h>

#include <algorithm>
#include <cctype>

namespace pb::lm {
namespace {

/// A cut is tested on at least this many bytes after it.
constexpr std::size_t lookahead = least_to_settle / 4;
constexpr int most_cuts_tried = 16;

bool is_space(char c) { return c == ' ' || c == '\n' || c == '\t'; }
bool is_punctuation(unsigned char c) { return c < 0x80 && std::ispunct(c) != 0; }
bool is_edge(char a, char b) { return is_space(a) != is_space(b) || is_punctuation(a) != is_punctuation(b); }

}  // namespace

Settled settle(const Tokenizer& tokenizer, std::string_view text, TextKind kind) {
  std::vector<Token> all;
  int tried = 0;
  for (std::size_t cut = text.size() - std::min(text.size(), lookahead); cut > 0 && tried < most_cuts_tried; --cut) {
    if (!is_edge(text[cut - 1], text[cut])) continue;
    if (tried++ == 0) all = tokenizer.encode(text, kind);
    const std::vector<Token> tail = tokenizer.encode(text.substr(cut), kind == TextKind::bare ? TextKind::part : kind);
    if (tail.size() > all.size() || !std::equal(tail.rbegin(), tail.rend(), all.rbegin())) continue;
    all.resize(all.size() - tail.size());
    return {cut, std::move(all)};
  }
  return {};
}

std::vector<Token> GrowingChat::encode(std::string_view text) {
  if (!text.starts_with(start_)) {
    settled_ = {};
    start_.clear();
  }
  if (const std::string_view rest = text.substr(settled_.bytes); rest.size() >= least_to_settle) {
    const Settled more = settle(tokenizer_, rest, TextKind::chat);
    settled_.bytes += more.bytes;
    settled_.tokens.insert(settled_.tokens.end(), more.tokens.begin(), more.tokens.end());
    start_ = text.substr(0, settled_.bytes + lookahead);
  }
  std::vector<Token> tokens = tokenizer_.encode(text.substr(settled_.bytes), TextKind::chat);
  tokens.insert(tokens.begin(), settled_.tokens.begin(), settled_.tokens.end());
  return tokens;
}

}  // namespace pb::lm
