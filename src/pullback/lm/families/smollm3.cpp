// SmolLM3: Llama with no positions (NoPE) in some layers, by default every fourth. Those may have a sliding window.
#include <pullback/lm/families/family.h>

namespace pb::lm {

Architecture describe_smollm3(const JsonFields& file) {
  const JsonFields config =
      with_defaults(file, {{"num_key_value_heads", 4}, {"rope_theta", 2e6}, {"tie_word_embeddings", true}});
  const std::vector<Index> has_rope = config.integers("no_rope_layers");  // in spite of its name
  const auto is_nope = [&](Index layer) {
    if (config.has("no_rope_layers")) {
      config.expect(layer < std::ssize(has_rope), "no_rope_layers", "it needs an entry for each layer");
      return has_rope[layer] == 0;
    }
    const Index interval = config.integer("no_rope_layer_interval", 4);
    config.expect(interval > 0, "no_rope_layer_interval", "it must be positive");
    return (layer + 1) % interval == 0;
  };

  Architecture model = llama_like(config, /*slides=*/is_nope);
  for (Index i = 0; LayerDescription & layer : model.description.layers) {
    if (is_nope(i++)) layer.attention().rope.reset();
    layer.attention().qkv_bias = layer.attention().output_bias = config.flag("attention_bias");
    layer.mlp().bias = config.flag("mlp_bias");
  }
  return model;
}

}  // namespace pb::lm
