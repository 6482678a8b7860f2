#include <pullback/lm/families/family.h>

#include <algorithm>
#include <ranges>

namespace pb::lm {

Architecture read_architecture(const JsonFields& config) {
  const std::string type = config.string("model_type", "");
  config.expect(families().contains(type), "model_type",
                "the supported types are " + comma_separated(std::views::keys(families())));
  const std::string weights = config.string("transformers_weights", "model.safetensors");
  config.expect(weights == "model.safetensors" || weights == "model.safetensors.index.json", "transformers_weights",
                "only model.safetensors and its shards are read");
  config.expect(!config.has("is_causal") || config.flag("is_causal"), "is_causal",
                "only causal attention is supported");
  return families().at(type)(config);
}

JsonFields with_defaults(JsonFields config, const std::map<std::string, JsonFields::Value>& defaults) {
  const std::vector<std::string> given = config.keys();
  for (const auto& [key, value] : defaults) {
    if (std::ranges::count(given, key) == 0) config.set(key, value);
  }
  return config;
}

}  // namespace pb::lm
