#include <pullback/lm/families/family.h>

#include <algorithm>
#include <ranges>
#include <set>

namespace pb::lm {
namespace {

void expect_causal(const JsonFields& config) {
  config.expect(!config.has("is_causal") || config.flag("is_causal"), "is_causal",
                "only causal attention is supported");
}

}  // namespace

Architecture read_architecture(const JsonFields& config) {
  const std::string type = config.string("model_type", "");
  config.expect(families().contains(type), "model_type",
                "the supported types are " + comma_separated(std::views::keys(families())));
  const std::string weights = config.string("transformers_weights", "model.safetensors");
  config.expect(weights == "model.safetensors" || weights == "model.safetensors.index.json", "transformers_weights",
                "only model.safetensors and its shards are read");
  expect_causal(config);
  return families().at(type)(config);
}

JsonFields with_defaults(JsonFields config, const std::map<std::string, JsonFields::Value>& defaults) {
  // To transformers, null here means no window, a key head for each query head, whole heads, and false.
  static const std::set<std::string> nullable{"sliding_window", "num_key_value_heads", "partial_rotary_factor",
                                              "tie_word_embeddings", "truncate"};
  const std::vector<std::string> given = config.keys();
  for (const auto& [key, value] : defaults) {
    if (nullable.contains(key) ? std::ranges::count(given, key) == 0 : !config.has(key)) config.set(key, value);
  }
  return config;
}

Index size_in(const JsonFields& fields, const std::string& key, std::optional<Index> fallback, Index limit) {
  const Index size = fields.integer(key, fallback);
  fields.expect(size > 0 && size <= limit, key, text("it must be from 1 to ", limit));
  return size;
}

double positive_in(const JsonFields& fields, const std::string& key, std::optional<double> fallback) {
  const double value = fields.number(key, fallback);
  fields.expect(value > 0, key, "it must be positive");
  return value;
}

Architecture text_model_of(const JsonFields& file, Architecture (*describe)(const JsonFields&), bool tied) {
  file.expect(file.has_object("text_config"), "text_config", "it must describe the text model");
  const JsonFields config = file.object("text_config");
  expect_causal(config);
  Architecture model = describe(config);
  // In transformers the multimodal class heeds the outer key and the text class the inner. Neither ties a head that
  // is stored and differs from the embedding.
  constexpr const char* key = "tie_word_embeddings";
  const bool outer = with_defaults(file, {{key, tied}}).flag(key);
  if (tied && !outer) model.description.tied = false;  // set on purpose, so a head that is not stored is missing
  model.tie_is_disputed = outer != model.description.tied;
  return model;
}

}  // namespace pb::lm
