// Qwen3: Llama with QK-norm.
#include <pullback/lm/families/family.h>

namespace pb::lm {

Architecture describe_qwen3(const JsonFields& config) {
  Architecture model = llama_like(with_defaults(config, {{"sliding_window", 4096}}),
                                  [&](Index layer) { return layer >= config.integer("max_window_layers", 28); });
  for (LayerDescription& layer : model.description.layers) {
    layer.attention().qk_norm = true;
    layer.attention().qkv_bias = layer.attention().output_bias = config.flag("attention_bias");
  }
  return model;
}

}  // namespace pb::lm
