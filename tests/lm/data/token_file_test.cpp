#include <pullback/io/file.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/text_files.h>
#include <pullback/lm/token_file.h>
#include <pullback/lm/tokenizer/settled_tokens.h>

#include <random>

#include "lm/sentencepiece.h"
#include "lm/tiny_qwen2.h"

using namespace pb;
using namespace pb::lm;
using namespace std::string_view_literals;

namespace {

/// Words, and all that joins across their edges.
std::string awkward_text(std::size_t bytes, unsigned seed) {
  const std::array parts{"the", "tape", " ",   " ",       "  ", "\n",         "\n\n", ".",
                         "\t",  "'s",   "123", "e\u0301", "語", "<|im_end|>", "<r>",  "<l>"};
  std::mt19937 random(seed);
  std::string all;
  while (all.size() < bytes) all += parts[random() % parts.size()];
  return all;
}

std::string without_spaces(std::string all) {
  std::erase_if(all, [](char c) { return c == ' ' || c == '\n' || c == '\t'; });
  return all;
}

std::string repeated(std::string_view unit, std::size_t bytes) {
  std::string all;
  while (all.size() < bytes) all += unit;
  return all;
}

MappedTokens in_pieces(const std::vector<std::string>& documents, const Tokenizer& tokenizer) {
  const testing::TempDir folder;
  TokenWriter writer(tokenizer, folder.path, 1);
  for (const std::string_view document : documents) {
    TextDecoder whole_characters;
    for (std::size_t at = 0; at < document.size(); at += 997)
      writer.add(whole_characters.push(document.substr(at, 997)));
    writer.end_document();
  }
  CHECK(std::filesystem::is_empty(folder.path));
  return writer.finish();
}

std::vector<std::shared_ptr<const Tokenizer>> varied_tokenizers() {
  std::vector<std::shared_ptr<const Tokenizer>> tokenizers{std::make_shared<ByteTokenizer>()};
  for (const char* change : {"{}", R"({"pre_tokenizer": {"type": "ByteLevel"}})",
                             R"({"pre_tokenizer": {"type": "ByteLevel", "use_regex": false}})",
                             R"({"pre_tokenizer": {"pretokenizers": [
           {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": ".{1,7}"}},
           {"type": "ByteLevel", "use_regex": false}]}})",
                             R"({"post_processor": {"type": "TemplateProcessing",
           "special_tokens": {"s": {"ids": [310]}, "e": {"ids": [311, 312]}},
           "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "e"}}]}})"}) {
    const testing::FolderCopy folder;
    folder.patch("tokenizer.json", change);
    tokenizers.push_back(load_tokenizer(folder.path));
  }
  for (const char* stages : {testing::mistral_stages, testing::phi3_stages, testing::gemma_stages}) {
    tokenizers.push_back(testing::sentencepiece(stages));
  }
  return tokenizers;
}

/// Counts the work that another tokenizer is given.
struct Counting final : Tokenizer {
  Index size() const override { return inner->size(); }
  Token end_of_text() const override { return inner->end_of_text(); }
  std::string decode(std::span<const Token> tokens) const override { return inner->decode(tokens); }
  std::string definition() const override { return inner->definition(); }
  std::vector<Token> encode_as(std::string_view text, TextKind kind) const override {
    total += text.size();
    longest = std::max(longest, text.size());
    return inner->encode(text, kind);
  }

  std::shared_ptr<const Tokenizer> inner = load_tokenizer(testing::tiny_qwen2());
  mutable std::size_t total = 0, longest = 0;
};

}  // namespace

TEST_CASE("text decodes the same wherever it is cut") {
  for (const std::string_view saved : {"\xEF\xBB\xBFone\r\né\r\r\n\uFEFF😀\n"sv,
                                       "\xFF\xFEo\0n\0e\0\r\0\n\0\xE9\0\r\0\r\0\n\0\xFF\xFE\x3D\xD8\0\xDE\n\0"sv}) {
    for (std::size_t first = 4; first < saved.size(); ++first) {
      TextDecoder decoder;
      std::string all = decoder.push(saved.substr(0, first));
      for (const char byte : saved.substr(first)) all += decoder.push({&byte, 1});
      CHECK(all == "one\né\n\n\uFEFF😀\n");
    }
  }
  for (const auto& [rest, words] : {std::pair{"\n\xA9"sv, "line 3"}, {"\nab\0c"sv, "zero byte"}}) {
    TextDecoder decoder;
    decoder.push("one\ntwo\r");
    CHECK_ERROR(decoder.push(rest), words);
  }
}

TEST_CASE("a corpus has the same tokens in pieces as it has whole") {
  const std::vector<std::string> documents{awkward_text(200'000, 1), "short", read_text("LICENSE"),
                                           without_spaces(awkward_text(60'000, 3)),
                                           repeated("the", 30'000) + repeated(" ", 30'000) + repeated("語.\n", 30'000)};
  const auto tokenizers = varied_tokenizers();
  for (std::size_t i = 0; i < tokenizers.size(); ++i) {
    INFO("tokenizer ", i);
    CHECK(std::ranges::equal(in_pieces(documents, *tokenizers[i]).tokens, tokenize(documents, *tokenizers[i])));
  }
}

TEST_CASE("the work of tokenising is linear in the text, and its pieces do not grow") {
  for (const std::size_t bytes : {50'000, 500'000}) {
    for (const auto& inner : {load_tokenizer(testing::tiny_qwen2()), testing::sentencepiece(testing::phi3_stages)}) {
      Counting words;
      words.inner = inner;
      in_pieces({awkward_text(bytes / 2, 2), repeated(R"({"key":123},)", bytes / 2)}, words);
      CHECK(words.total < 3 * bytes);
      CHECK(words.longest < 10'000);
    }
    const Counting one_word;
    in_pieces({repeated("a", bytes)}, one_word);
    CHECK(one_word.total < bytes + 100);
  }
}

TEST_CASE("each rendering of a growing chat has the tokens that it has alone") {
  for (const auto& tokenizer : varied_tokenizers()) {
    GrowingChat growing(*tokenizer);
    std::string rendering;
    for (unsigned turn = 0; turn < 12; ++turn) {
      rendering += awkward_text(2'500, turn);
      if (turn == 8) rendering.insert(rendering.find(' ', 1'000), "rewritten");
      CHECK_MESSAGE(growing.encode(rendering) == tokenizer->encode(rendering, TextKind::chat), "turn ", turn);
    }
  }
}

TEST_CASE("the work of tokenising a chat is linear in its turns") {
  const std::string answer = repeated("Yes, it is. ", 2'000);
  for (const std::size_t turns : {6, 60}) {
    Chat chat;
    for (std::size_t turn = 0; turn < turns; ++turn) {
      chat.add("user", text(turn, '?'));
      chat.add("assistant", answer);
    }
    const Counting tokenizer;
    const Example example = chat_examples(chat, ChatTemplate::for_bytes(), tokenizer).at(0);
    CHECK(tokenizer.total < turns * 2 * least_to_settle);
    std::string expected;
    for (std::size_t turn = 0; turn < turns; ++turn) {
      expected += text("<|im_start|>user\n", turn, "?<|im_end|>\n<|im_start|>assistant\n[[", answer, "<|im_end|>]]\n");
    }
    CHECK(show_mask(example, tokenizer) == expected);
  }
}

TEST_CASE("a document that starts with BOS gets no second one") {
  const testing::FolderCopy folder;
  folder.patch("tokenizer_config.json", R"({"bos_token": "<|im_start|>"})");
  const Token start = load_tokenizer(folder.path)->encode("<|im_start|>").at(0);
  folder.patch("tokenizer.json",
               text(R"({"post_processor": {"type": "TemplateProcessing", "special_tokens": {"s": {"ids": [)", start,
                    R"(]}}, "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}]}})")
                   .c_str());
  const auto tokenizer = load_tokenizer(folder.path);
  const MappedTokens stream = in_pieces({"<|im_start|>a", "b"}, *tokenizer);
  CHECK(tokenizer->decode(stream.tokens) == "<|im_start|>a<|im_end|><|im_start|>b<|im_end|>");
}

TEST_CASE("mapped tokens give the rows of tokens in memory") {
  const MappedTokens stream = in_pieces({"abcde", "fg"}, ByteTokenizer());
  for (const Index length : {1, 3, 4, 9, 100}) {
    const TextDataset expected({stream.tokens.begin(), stream.tokens.end()}, length);
    const auto rows = cut_into_rows(stream, length);
    REQUIRE(rows->size() == expected.size());
    for (Index i = 0; i < rows->size(); ++i) {
      CHECK(rows->length(i) == expected.length(i));
      CHECK((rows->at(i).ids == expected.at(i).ids && rows->at(i).trained == expected.at(i).trained));
    }
    CHECK_ERROR(rows->at(rows->size()), "no example");
  }
}
