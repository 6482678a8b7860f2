// Qwen2 and Qwen2.5: Llama with biases on q, k and v, which no key mentions.
#include <pullback/lm/families/family.h>

namespace pb::lm {

Architecture describe_qwen2(const JsonFields& config) {
  Architecture model = llama_like(with_defaults(config, {{"sliding_window", 4096}}),
                                  [&](Index layer) { return layer >= config.integer("max_window_layers", 28); });
  for (LayerDescription& layer : model.description.layers) layer.attention().qkv_bias = true;
  return model;
}

}  // namespace pb::lm
