// Random text through the tokenizers and back.
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/tokenizer.h>
#include <pullback/lm/tokenizer/nfc.h>

#include <random>

#include "testing.h"

using namespace pb;
using namespace pb::lm;

namespace {

constexpr std::uint64_t texts = testing::sanitized ? 300 : 2000;

/// Words that merge, special tokens whole and in part, and characters of every length, some of which compose.
std::string random_text(std::mt19937_64& random) {
  constexpr std::array words{" the", "ing", "'s", "  ", "\r\n", "2024", "<|im_end|>", "<|endoftext|>", "<|im_", "|>"};
  constexpr std::array<std::pair<char32_t, char32_t>, 7> ranges{{{0, 0x80},
                                                                 {'a', 'z' + 1},
                                                                 {0x80, 0x800},
                                                                 {0x300, 0x330},
                                                                 {0x1100, 0x11C3},
                                                                 {0x800, 0xD800},
                                                                 {0xE000, 0x110000}}};
  std::string made;
  for (std::uint64_t count = random() % 40; count > 0; --count) {
    const auto [begin, end] = ranges[random() % ranges.size()];
    append_utf8(made, begin + static_cast<char32_t>(random() % (end - begin)));
    if (random() % 3 == 0) made += words[random() % words.size()];
  }
  return made;
}

/// A byte that UTF-8 never has, a stray continuation, a character cut short, an overlong one, or a surrogate.
std::string random_damage(std::mt19937_64& random) {
  constexpr std::array damage{"\xFF", "\x80", "\xE4\xB8", "\xC0\xAF", "\xED\xB0\x80", "\xF4\x90\x80\x80"};
  return damage[random() % damage.size()];
}

/// As `generate` prints: a token at a time.
std::string streamed(const Tokenizer& tokenizer, const std::vector<Token>& tokens) {
  Utf8Stream stream;
  std::string shown;
  for (const Token& token : tokens) shown += stream.push(tokenizer.decode({&token, 1}));
  return shown + stream.finish();
}

}  // namespace

TEST_CASE("any bytes come back from the byte tokenizer") {
  const ByteTokenizer tokenizer;
  for (std::uint64_t seed = 0; seed < texts; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    std::string bytes = random_text(random);
    bytes.insert(random() % (bytes.size() + 1), random_damage(random));
    for (const TextKind kind : {TextKind::whole, TextKind::part, TextKind::chat}) {
      const std::vector<Token> tokens = tokenizer.encode(bytes, kind);
      REQUIRE(tokenizer.decode(tokens) == bytes);
      REQUIRE(streamed(tokenizer, tokens) == valid_utf8(bytes));
      if (kind != TextKind::chat) REQUIRE(tokens.size() == bytes.size());
    }
  }
}

TEST_CASE("any text comes back from BPE, up to NFC, and any other bytes are refused at their place") {
  const auto tokenizer = load_tokenizer("tests/cases/tiny-qwen2");
  for (std::uint64_t seed = 0; seed < texts; ++seed) {
    CAPTURE(seed);
    std::mt19937_64 random(seed);
    const std::string given = random_text(random), after = random_text(random);
    const std::vector<Token> tokens = tokenizer->encode(given);
    REQUIRE(nfc(tokenizer->decode(tokens)) == nfc(given));
    REQUIRE(streamed(*tokenizer, tokens) == tokenizer->decode(tokens));
    REQUIRE(tokenizer->encode(tokenizer->decode(tokens)) == tokens);
    const std::string normal = nfc(given);
    REQUIRE(tokenizer->decode(tokenizer->encode(normal)) == normal);
    CHECK_ERROR(tokenizer->encode(text(given, random_damage(random), after)), text("UTF-8 at byte ", given.size()));
  }
}
