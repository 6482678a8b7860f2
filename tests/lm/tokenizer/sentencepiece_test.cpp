// BPE over characters. The expected tokens are those of Hugging Face's `tokenizers`.
#include "lm/sentencepiece.h"

#include <pullback/lm/record_dataset.h>

#include "lm/tiny_qwen2.h"
#include "tools/desk.h"

namespace pb::lm {
namespace {

using namespace testing;

/// What each token spells, with a bar after it.
std::string barred(const Tokenizer& tokenizer, std::string_view given, TextKind kind = TextKind::bare) {
  std::string all;
  for (const Token token : tokenizer.encode(given, kind)) all += tokenizer.decode_part({&token, 1}) + '|';
  return all;
}

TEST_CASE("a space goes before the text, before each stretch of it, or nowhere, as the stages say") {
  const char* always = R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "add_prefix_space": true}})";
  for (const auto& [stages, plain, spaced] : {std::array{mistral_stages, " the|.| the|</s>|the|", " the|</s>| the|"},
                                              {phi3_stages, " the|.| the|</s>| the|", "  |the|</s>|  |the|"},
                                              {gemma_stages, "the|.| the|</s>|the|", " the|</s>| the|"}}) {
    const auto tokenizer = sentencepiece(stages);
    CHECK_EQ(barred(*tokenizer, "the. the</s>the"), plain);
    CHECK_EQ(barred(*tokenizer, " the</s> the"), spaced);
    CHECK_EQ(barred(*tokenizer, "the. e", TextKind::part), "the|. |e|");
    CHECK_EQ(barred(*tokenizer, "", TextKind::whole), "<s>|");
  }
  CHECK_EQ(barred(*sentencepiece(always), "the. e</s>the"), " the|.| |e|</s>| the|");
}

TEST_CASE("a character that is no token falls back on its bytes") {
  nlohmann::json file = sentencepiece_file(gemma_stages);
  CHECK(parse_tokenizer(file.dump())->encode("é語\n", TextKind::bare) ==
        std::vector{4 + 0xC3, 4 + 0xA9, 266, 4 + '\n'});
  file["model"]["vocab"].erase("<0x61>");  // "a" needs none
  CHECK_EQ(barred(*parse_tokenizer(file.dump()), "aé"), "a|\xC3|\xA9|");
  file["model"]["vocab"].erase("<0x62>");
  CHECK_ERROR(parse_tokenizer(file.dump()), "byte_fallback", "<0x62>");
}

TEST_CASE("lstrip and rstrip swallow Unicode's white space") {
  const auto tokenizer = sentencepiece(gemma_stages);
  CHECK_EQ(barred(*tokenizer, "a <r> \n\u3000a\t<l> a"), "a| |<r>|a|<l>| a|");
  CHECK_EQ(barred(*tokenizer, "<r> <l><r>\x1C<l>"), "<r>|<l>|<r>|\x1C|<l>|");
}

TEST_CASE("decoding drops the leading space of a text, and not of a part") {
  const char* metaspace = R"({"decoder": {"type": "Metaspace", "replacement": "▁"}})";
  const std::vector<Token> tokens = sentencepiece(mistral_stages)->encode("  the a", TextKind::bare);
  for (const auto& [stages, whole] :
       {std::pair{mistral_stages, " the a"}, {gemma_stages, "  the a"}, {metaspace, "the a"}}) {
    CHECK_EQ(sentencepiece(stages)->decode(tokens), whole);
    CHECK_EQ(sentencepiece(stages)->decode_part(tokens), "  the a");
  }
}

TEST_CASE("stages that would not be followed exactly are refused by name") {
  for (const auto& [stages, words] : {
           std::pair{R"({"normalizer": {"type": "Replace", "pattern": {"Regex": " +"}, "content": " "}})", "Regex"},
           {R"({"normalizer": {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}})", "longer"},
           {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "last"}})", "last"},
           {R"({"pre_tokenizer": {"type": "Metaspace", "replacement": ""}})", "replacement"},
           {R"({"decoder": {"type": "Strip", "content": " ", "start": 1, "stop": 0, "decoders": null}})", "Strip"},
           {R"({"decoder": {"type": "ByteLevel", "decoders": null}})", "ByteLevel"},
       }) {
    CHECK_ERROR(sentencepiece(stages), words, "not supported");
  }
}

TEST_CASE("masks follow the spaces that a tokenizer adds and swallows") {
  const Records records = parse_records(R"({"messages": [{"role": "user", "content": "a"},
      {"role": "assistant", "content": "the"}, {"role": "user", "content": "e"}, {"role": "assistant", "content": "é"}]})",
                                        "a.json");
  const auto mask = [&](const char* stages, std::string_view opener, std::string_view closer) {
    const auto tokenizer = sentencepiece(stages);
    const ChatTemplate chat(text("{% for m in messages %}{{ '", opener, "' + m.content + '", closer,
                                 "' }}{% endfor %}{{ '", opener, "' if add_generation_prompt }}"));
    return marked_text(RecordDataset(records, *tokenizer, chat).at(0), *tokenizer, "[", "]");
  };
  CHECK_EQ(mask(phi3_stages, "<r>\\n\\n", "</s>"), "<r> a</s><r>[ the</s>]<r> e</s><r>[ é</s>]");
  CHECK_EQ(mask(phi3_stages, "<s>", "<r>\\n"), "<s> a<r><s>[ the<r>]<s> e<r><s>[ é<r>]");
  CHECK_EQ(mask(mistral_stages, "t: ", "</s>"), "t: a</s>t:[ the</s>]t: e</s>t: [é</s>]");
  CHECK_EQ(mask(gemma_stages, "<s>\\n", "     <l>"), "<s>\na<l><s>\n[the<l>]<s>\ne<l><s>\n[é<l>]");
}

TEST_CASE("a Llama with such a tokenizer continues a text with its space, and answers without it") {
  const Desk desk;
  std::filesystem::copy("tests/cases/tiny-llama", desk.path / "llama");
  write_file(desk.path / "llama/tokenizer_config.json", R"({"eos_token": "</s>", "add_prefix_space": true,
      "chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}"})");
  nlohmann::json file = sentencepiece_file(mistral_stages);
  const Words generate{"generate", "--model",       "llama", "--device",     "cpu", "--prompt",
                       "the",      "--temperature", "0",     "--max-tokens", "1"};
  file.erase("post_processor");  // so that the template and --raw give the same prompt
  write_file(desk.path / "llama/tokenizer.json", file.dump());
  const Token drawn = json_lines(desk.run(generate + Words{"--json"}).out).at(0).at("ids").at(0);

  nlohmann::json& vocabulary = file["model"]["vocab"];
  for (nlohmann::json& id : vocabulary) {
    if (id == drawn) id = vocabulary["▁a"];
  }
  vocabulary["▁a"] = drawn;
  write_file(desk.path / "llama/tokenizer.json", file.dump());
  CHECK_EQ(desk.run(generate + Words{"--raw"}).out, "the a\n");
  CHECK_EQ(json_lines(desk.run(generate + Words{"--raw", "--json"}).out).at(0).at("text"), " a");
  CHECK_EQ(desk.run(generate).out, "a\n");
}

}  // namespace
}  // namespace pb::lm
