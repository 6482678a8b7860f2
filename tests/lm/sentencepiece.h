// Small tokenizers in the layouts that SentencePiece models are published in.
#pragma once

#include <pullback/core/error.h>
#include <pullback/lm/tokenizer.h>

#include <nlohmann/json.hpp>

namespace pb::testing {

/// Patches for `sentencepiece_file`.
inline constexpr const char *mistral_stages = R"({
    "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false}})",
                            *phi3_stages = R"({"normalizer": {"type": "Sequence", "normalizers": [
    {"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]}})",
                            *gemma_stages = R"({
    "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    "pre_tokenizer": {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious"},
    "decoder": {"decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                             {"type": "ByteFallback"}, {"type": "Fuse"}]}})";

/// A tokenizer.json of under 300 tokens, with BOS and EOS. <r> swallows the white space after it, and <l> that before.
inline nlohmann::json sentencepiece_file(const char* stages) {
  auto file = nlohmann::json::parse(R"({
      "model": {"type": "BPE", "byte_fallback": true, "vocab": {"<s>": 0, "</s>": 1, "<r>": 2, "<l>": 3},
                "merges": [["▁", "▁"], ["h", "e"], ["t", "he"], ["▁", "the"], ["▁", "a"], [".", "▁"]]},
      "added_tokens": [{"id": 0, "content": "<s>"}, {"id": 1, "content": "</s>"},
                       {"id": 2, "content": "<r>", "rstrip": true}, {"id": 3, "content": "<l>", "lstrip": true}],
      "post_processor": {"type": "TemplateProcessing", "special_tokens": {"<s>": {"ids": [0]}},
                         "single": [{"SpecialToken": {"id": "<s>"}}, {"Sequence": {"id": "A"}}]},
      "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
          {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
      "bos_token": "<s>", "eos_token": "</s>"})");
  nlohmann::json& vocabulary = file["model"]["vocab"];
  const auto add = [&](const std::string& name) { vocabulary.emplace(name, vocabulary.size()); };
  constexpr std::string_view digits = "0123456789ABCDEF";
  for (std::size_t byte = 0; byte < 256; ++byte) add(text("<0x", digits[byte / 16], digits[byte % 16], '>'));
  for (const char* name : {"▁", "a", "e", "h", "t", ".", "語", "▁▁", "he", "the", "▁the", "▁a", ".▁"}) add(name);
  file.merge_patch(nlohmann::json::parse(stages));
  return file;
}

inline std::shared_ptr<const lm::Tokenizer> sentencepiece(const char* stages) {
  return lm::parse_tokenizer(sentencepiece_file(stages).dump());
}

}  // namespace pb::testing
