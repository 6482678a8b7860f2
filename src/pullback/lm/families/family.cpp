#include <pullback/lm/families/family.h>

#include <algorithm>
#include <ranges>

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
  const std::vector<std::string> given = config.keys();
  for (const auto& [key, value] : defaults) {
    if (std::ranges::count(given, key) == 0) config.set(key, value);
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

JsonFields text_config_of(const JsonFields& file) {
  file.expect(file.has_object("text_config"), "text_config", "it must describe the text model");
  JsonFields config = file.object("text_config");
  expect_causal(config);
  if (file.has("tie_word_embeddings")) config.set("tie_word_embeddings", file.flag("tie_word_embeddings"));
  return config;
}

}  // namespace pb::lm
