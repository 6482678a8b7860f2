#include <pullback/io/file.h>
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/tokenizer.h>
#include <pullback/lm/tokenizer/merges.h>
#include <pullback/lm/tokenizer/nfc.h>
#include <pullback/lm/tokenizer/pattern.h>

#include <nlohmann/json.hpp>
#include <random>

#include "testing.h"

using namespace pb;
using namespace pb::lm;
using namespace std::string_literals;
using nlohmann::json;
using Tokens = std::vector<Token>;
using Pieces = std::vector<std::string>;

namespace {

const std::filesystem::path qwen = "tests/cases/tiny-qwen2";

/// The tiny tokenizer's files, to be edited and then loaded.
struct Files : testing::TempDir {
  json file = json::parse(read_file(qwen / "tokenizer.json")), config = {{"eos_token", "<|im_end|>"}};

  std::shared_ptr<const Tokenizer> load() const {
    write_file(path / "tokenizer.json", file.dump());
    write_file(path / "tokenizer_config.json", config.dump());
    return load_tokenizer(path);
  }
  Token id(const std::string& name) const { return file.at("model").at("vocab").at(name); }
  Token add_word(const std::string& name) { return file["model"]["vocab"][name] = next++; }
  Token add_token(const std::string& content, bool normalized = false) {
    file["added_tokens"].push_back({{"id", next}, {"content", content}, {"normalized", normalized}});
    return next++;
  }
  Token next = 313;
};

Pieces pieces(const Tokenizer& tokenizer, std::string_view text) {
  Pieces all;
  for (const Token token : tokenizer.encode(text)) all.push_back(tokenizer.decode({&token, 1}));
  return all;
}

Pieces split(std::string_view pattern, std::string_view text) {
  Pieces all;
  lm::Pattern(pattern).split(text, [&](std::string_view piece) { all.emplace_back(piece); });
  return all;
}

std::string repeated(std::string_view unit, std::size_t bytes) {
  std::string all;
  while (all.size() < bytes) all += unit;
  return all;
}

}  // namespace

TEST_CASE("tokenizer.json gives transformers' ids, with either spelling of merges and through its definition") {
  Files files;
  for (json& merge : files.file["model"]["merges"]) {
    const std::string both = merge;
    merge = json::array({both.substr(0, both.find(' ')), both.substr(both.find(' ') + 1)});
  }
  const auto loaded = load_tokenizer(qwen);
  const json texts = json::parse(read_file(qwen / "expected.json")).at("texts");
  REQUIRE(texts.size() > 1);
  for (const auto& tokenizer : {loaded, files.load(), parse_tokenizer(loaded->definition())}) {
    CHECK(tokenizer->size() == 313);
    CHECK(tokenizer->end_of_text() == 312);
    CHECK(!tokenizer->start_of_text());
    for (const json& one : texts) CHECK(json(tokenizer->encode(one["text"].get<std::string>())) == one["ids"]);
  }
}

TEST_CASE("BPE decodes what it encodes, and refuses what is not UTF-8") {
  const auto tokenizer = load_tokenizer(qwen);
  std::string all = "a\0b \0\0<|im_end|>\r\n 中文 🙂"s;
  for (char32_t code = 0; code < 0x300; ++code) append_utf8(all, code);
  CHECK(tokenizer->decode(tokenizer->encode(all)) == all);
  CHECK(pieces(*tokenizer, "a\0b"s) == Pieces{"a", "\0"s, "b"});
  CHECK(tokenizer->encode("").empty());
  CHECK(tokenizer->decode(Tokens{313, 64, 1 << 30}) == "a");
  CHECK_ERROR(tokenizer->decode(Tokens{-1}), "-1");
  for (const char* bad : {"ab\xFF", "ab\xC3", "ab\xC0\x80", "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80"}) {
    CHECK_ERROR(tokenizer->encode(bad), "UTF-8", "byte 2");
  }
}

TEST_CASE("NFC orders and composes, and applies only if the file asks") {
  CHECK(nfc("e\u0301\0\u212B\uFB01"s) == "\u00E9\0\u00C5\uFB01"s);
  CHECK(nfc("s\u0307\u0323") == "\u1E69");
  CHECK(nfc("\u1100\u1161\u11A8\uAC00\u11A7") == "\uAC01\uAC00\u11A7");
  CHECK(nfc("q\u0301\u0300\u0323") == "q\u0323\u0301\u0300");
  CHECK(nfc("\u0958") == "\u0915\u093C");  // excluded from composition
  Files files;
  CHECK(pieces(*files.load(), "e\u0301") == Pieces{"\u00E9"});
  files.file["normalizer"] = nullptr;
  CHECK(pieces(*files.load(), "e\u0301") == Pieces{"e", "\xCC", "\x81"});
}

TEST_CASE("added tokens are cut out leftmost, then longest, and before NFC unless they are normalized") {
  Files files;
  const Token ab = files.add_token("<a"), abc = files.add_token("<ab"), raw = files.add_token("o\u0301");
  const Token late = files.add_token("\u0155", true);
  files.add_token("bcdef");
  files.config["added_tokens_decoder"] = {{"312", {{"content", "<|im_end|>"}}}, {"318", {{"content", "<new>"}}}};
  const auto tokenizer = files.load();
  CHECK(tokenizer->encode("<a<abcdef") == Tokens{ab, abc, files.id("c"), files.id("d"), files.id("e"), files.id("f")});
  CHECK(tokenizer->encode("o\u0301r\u0301<new>") == Tokens{raw, late, 318});
  CHECK(tokenizer->decode(Tokens{late, 399, 318}) == "\u0155<new>");
}

TEST_CASE("a post-processor's tokens go round whole texts only") {
  Files files;
  files.file["post_processor"] = json::parse(R"({"type": "Sequence", "processors": [{"type": "ByteLevel"},
      {"type": "TemplateProcessing", "special_tokens": {"s": {"ids": [310]}, "e": {"ids": [311, 312]}},
       "single": [{"SpecialToken": {"id": "s"}}, {"Sequence": {"id": "A"}}, {"SpecialToken": {"id": "e"}}]}]})");
  files.file["truncation"] = {{"max_length", 1}};
  const auto tokenizer = files.load();
  CHECK(tokenizer->encode("a") == Tokens{310, 64, 311, 312});
  CHECK(tokenizer->encode("a", TextKind::part) == Tokens{64});
  CHECK(tokenizer->encode("<|im_start|>a", TextKind::chat) == Tokens{311, 64});
  json& stages = files.file["post_processor"]["processors"];
  stages[0] = stages[1];
  CHECK_ERROR(files.load(), "a second TemplateProcessing");
}

TEST_CASE("BOS and EOS are found in each of the places where folders name them") {
  Files files;
  files.config["bos_token"] = {{"content", "<|im_start|>"}};
  CHECK(parse_tokenizer(files.load()->definition())->start_of_text() == 311);
  files.config = {{"bos_token", nullptr}};
  CHECK_ERROR(files.load(), "tokenizer_config.json", "eos_token");
  write_file(files.path / "config.json", R"({"bos_token_id": 310, "eos_token_id": [310, 312]})");
  CHECK(files.load()->end_of_text() == 310);
  CHECK(!files.load()->start_of_text());
  write_file(files.path / "special_tokens_map.json", R"({"eos_token": "<|im_start|>"})");
  CHECK(files.load()->end_of_text() == 311);
  files.config["eos_token"] = "<|im_end|>";
  CHECK(files.load()->end_of_text() == 311);
  files.config["added_tokens_decoder"] = json::object();  // which marks the newer layout
  CHECK(files.load()->end_of_text() == 312);
  files.config["eos_token"] = "</s>";
  CHECK_ERROR(files.load(), "eos_token", "</s>", "not in the vocabulary");
}

TEST_CASE("tokens that only the other files mention get transformers' ids") {
  const auto encode = [](const char* config, const char* text, const char* older_list = nullptr) {
    Files files;
    files.config.update(json::parse(config));
    if (older_list) write_file(files.path / "added_tokens.json", older_list);
    return parse_tokenizer(files.load()->definition())->encode(text);
  };
  for (const char* config :
       {R"({"pad_token": "<new>", "unk_token": ""})", R"({"additional_special_tokens": ["<new>"]})",
        R"({"extra_special_tokens": {"image_token": "<new>"}})"}) {
    CHECK(encode(config, "<new>") == Tokens{313});
  }
  CHECK(encode("{}", "<b><a>", R"({"<a>": 314, "<b>": 313})") == Tokens{313, 314});
  CHECK(encode("{}", "  in") == Tokens{220, 220, 268});
  CHECK(encode(R"({"eos_token": "in"})", "  in") == Tokens{258, 268});
  CHECK(encode(R"({"added_tokens_decoder": {"313": {"content": "e\u0301"}}})", "\u00E9") == Tokens{313});
  CHECK(encode(R"({"add_bos_token": true, "bos_token": "<|im_start|>"})", "a") == Tokens{64});
  CHECK_ERROR(encode(R"({"added_tokens_decoder": {"312": {"content": "<|im_end|>", "single_word": true}}})", ""),
              "tokenizer_config.json", "single_word");
  CHECK(encode(R"({"added_tokens_decoder": {"312": {"content": "<|im_end|>", "rstrip": true}}})", "<|im_end|>\n a") ==
        Tokens{312, 64});
  CHECK_ERROR(encode(R"({"added_tokens_decoder": {"318": {"content": "<new>"}}})", ""), "next free one is 313");
  CHECK_ERROR(encode(R"({"added_tokens_decoder": {"x": {"content": "<new>"}}})", ""), "'x' is not an id");
  CHECK_ERROR(encode(R"({"pad_token": 3})", ""), "tokenizer_config.json: pad_token", "must be a string");
}

TEST_CASE("merges may start with the version line of merges.txt") {
  Files files;
  json& merges = files.file["model"]["merges"];
  merges.insert(merges.begin(), "#version: 0.2");
  CHECK(files.load()->encode("in") == Tokens{268});
}

TEST_CASE("ignore_merges takes a whole piece from the vocabulary") {
  Files files;
  const Token word = files.add_word("Ġxyz");
  CHECK(files.load()->encode(" xyz").size() == 4);
  files.file["model"]["ignore_merges"] = true;
  CHECK(files.load()->encode(" xyz") == Tokens{word});
  CHECK(files.load()->encode(" xyzz").size() == 5);
}

TEST_CASE("Digits and ByteLevel split the pieces of the stage before") {
  Files files;
  files.add_word("Ġ1");
  files.add_word("a,");
  files.file["model"]["merges"] = json::array({"a ,", "Ġ 1", "1 2", "3 4"});
  const auto with = [&](const json& digits, const json& use_regex) {
    files.file["pre_tokenizer"]["pretokenizers"] =
        json::array({digits, {{"type", "ByteLevel"}, {"use_regex", use_regex}}});
    return pieces(*files.load(), "a, 1234");
  };
  CHECK(with(nullptr, false) == Pieces{"a,", " 1", "2", "34"});
  CHECK(with(nullptr, nullptr) == Pieces{"a", ",", " 1", "2", "34"});
  CHECK(with({{"type", "Digits"}, {"individual_digits", false}}, true) == Pieces{"a", ",", " ", "12", "34"});
  CHECK(with({{"type", "Digits"}, {"individual_digits", true}}, false) == Pieces{"a,", " ", "1", "2", "3", "4"});
}

TEST_CASE("a byte that the vocabulary lacks is dropped, as in transformers") {
  Files files;
  files.file["model"]["vocab"].erase("~");
  CHECK(pieces(*files.load(), "a~b") == Pieces{"a", "b"});
  files.file["model"]["unk_token"] = "<|endoftext|>";
  CHECK_ERROR(files.load(), "unk_token");
}

TEST_CASE("a pattern keeps matches and gaps") {
  CHECK(split(R"(\p{N}{1,3})", "a12345é") == Pieces{"a", "123", "45", "é"});
  CHECK(split("x*", "éxxa") == Pieces{"é", "xx", "a"});
  CHECK(split(R"(\s+)", "\u180E\u0085\u3000\x1C") == Pieces{"\u180E", "\u0085\u3000", "\x1C"});
  CHECK(split(R"([^\s]+)", "a\u180E b") == Pieces{"a\u180E", " ", "b"});
  CHECK(split(R"([^\S\n]+)", "a \u180E\n") == Pieces{"a", " ", "\u180E\n"});
  CHECK(split("(?:a|bc)+", repeated("abc", 30'000)).size() == 1);  // too deep for the stack of compiled patterns
}

TEST_CASE("a pattern that PCRE2 would read otherwise than Oniguruma is refused") {
  for (const char* pattern : {R"(\b)", R"([\w])", R"(\pL)", R"(\Qa\E)", R"(\xC3\xA9)", R"(\h)", "(?m)..", "t(?i)he|a",
                              "a{,2}", "a{2}?", "[[:alpha:]]"}) {
    CHECK_ERROR(lm::Pattern{pattern}, "is not supported");
  }
}

TEST_CASE("merges go by rank, then from the left, in linear work") {
  Merges merges;
  merges.add(1, 2, 3);
  merges.add(0, 1, 4);
  for (Token token = 10; token < 30; ++token) merges.add(token, token, token + 1);
  Tokens tokens{0, 1, 2, 0, 1, 10, 10, 10};
  merges.apply(tokens);
  CHECK(tokens == Tokens{0, 3, 4, 11, 10});

  tokens.assign(1 << 20, 10);
  const Index work = merges.apply(tokens);
  CHECK(tokens == Tokens{30});
  CHECK(work >= (1 << 20) - 1);
  CHECK(work < 3 << 20);
}

TEST_CASE("short and long pieces merge as the definition says, whatever the order of the ranks") {
  // A token is a string of bits behind a leading 1, so that most can be made in several ways.
  std::vector<std::array<Token, 3>> all;
  for (Token merged = 4; merged < 32; ++merged) {
    for (Token shift = 2; shift <= merged / 2; shift *= 2)
      all.push_back({merged / shift, shift + merged % shift, merged});
  }
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::ranges::shuffle(all, random);  // so that a merge may lead to one of a better rank
    const std::span rules = std::span(all).first(40);
    Merges merges;
    for (const auto& [left, right, merged] : rules) merges.add(left, right, merged);

    for (const std::size_t length : {rules.size(), std::size_t{100}}) {
      Tokens tokens(length);
      for (Token& token : tokens) token = random() % 4 == 0 ? 2 : 3;
      Tokens expected = tokens;
      for (std::size_t rank = 0; rank < rules.size();) {
        const auto pair = std::ranges::search(expected, std::span(rules[rank]).first(2));
        if (pair.empty()) {
          ++rank;
          continue;
        }
        pair.front() = rules[std::exchange(rank, 0)][2];
        expected.erase(pair.begin() + 1);
      }
      merges.apply(tokens);
      CHECK_MESSAGE(tokens == expected, "seed ", seed, ", length ", length);
    }
  }
}

TEST_CASE("a megabyte in one piece meets no limit") {
  Files files;
  const auto own_split = files.load();
  files.file["pre_tokenizer"] = {{"type", "ByteLevel"}};
  for (const auto& tokenizer : {own_split, files.load()}) {
    for (const char* unit : {" ", "in", "\n", "\u3000", "?"}) {
      const std::string run = repeated(unit, 1 << 20) + "x";
      CHECK((tokenizer->decode(tokenizer->encode(run)) == run));
    }
  }
  CHECK((nfc(repeated("\u0301\u0323", 1 << 20)) == repeated("\u0323", 1 << 19) + repeated("\u0301", 1 << 19)));
}

TEST_CASE("what a tokenizer file asks for and does not get is refused by name") {
  const json cases = json::parse(R"([
      ["/model/type", "Unigram", "Unigram"],
      ["/model/type", "WordPiece", "WordPiece"],
      ["/model/byte_fallback", true, "byte_fallback"],
      ["/model/dropout", 0.1, "dropout"],
      ["/model/continuing_subword_prefix", "##", "continuing_subword_prefix"],
      ["/model/end_of_word_suffix", "</w>", "end_of_word_suffix"],
      ["/model/ignore_merges", "yes", "ignore_merges"],
      ["/model/vocab", [], "vocab"],
      ["/model/vocab/a", -1, "got -1"],
      ["/model/vocab/a", 4294967360, "got 4294967360"],
      ["/model/vocab/a", 65, "id 65"],
      ["/model/merges", null, "merges"],
      ["/model/merges/0", "a b c", "a b c"],
      ["/model/merges/0", "q q", "\"qq\" is not in the vocabulary"],
      ["/normalizer/type", "NFKC", "NFKC"],
      ["/pre_tokenizer", {"type": "Metaspace"}, "Metaspace"],
      ["/pre_tokenizer", null, "no ByteLevel"],
      ["/pre_tokenizer/pretokenizers/2", {"type": "Digits"}, "after ByteLevel"],
      ["/pre_tokenizer/pretokenizers/1/add_prefix_space", true, "add_prefix_space"],
      ["/pre_tokenizer/pretokenizers/0/behavior", "Removed", "Removed"],
      ["/pre_tokenizer/pretokenizers/0/invert", true, "invert"],
      ["/pre_tokenizer/pretokenizers/0/pattern", {"String": " "}, "String"],
      ["/pre_tokenizer/pretokenizers/0/pattern/Regex", "(a", "malformed"],
      ["/pre_tokenizer/pretokenizers/0/pattern/Regex", "[a-z&&b]", "&&"],
      ["/pre_tokenizer/pretokenizers/0/pattern/Regex", "\\p{N}{1,3}+", "}+"],
      ["/added_tokens/0/single_word", true, "single_word"],
      ["/added_tokens/0/content", "", "empty"],
      ["/added_tokens/0/content", "a", "two ids"],
      ["/post_processor/type", "RobertaProcessing", "RobertaProcessing"],
      ["/post_processor", {"type": "TemplateProcessing", "single": []}, "one Sequence"],
      ["/decoder/type", "Metaspace", "Metaspace"]])");
  for (const json& one : cases) {
    Files files;
    files.file[json::json_pointer(one[0].get<std::string>())] = one[1];
    CHECK_ERROR(files.load(), "tokenizer.json", one[2].get<std::string>());
  }

  Files files;
  CHECK_ERROR(load_tokenizer(files.path), "tokenizer.json");
  CHECK_ERROR(load_tokenizer(qwen / "tokenizer.json"), "folder");
  files.config["add_prefix_space"] = true;
  CHECK_ERROR(files.load(), "tokenizer_config.json", "add_prefix_space");
  const auto load_text = [&](const std::string& contents) {
    write_file(files.path / "tokenizer.json", contents);
    return load_tokenizer(files.path);
  };
  CHECK_ERROR(load_text("{\n\"model\": {"), "tokenizer.json", "line 2");
  CHECK_ERROR(load_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull");
  CHECK_ERROR(load_text("{\"a\":" + repeated("[", 100'000) + repeated("]", 100'000) + "}"), "nested");
}
