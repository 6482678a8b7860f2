// Llama 2 and 3, and the models that borrow their type, such as SmolLM2.
#include <pullback/lm/families/family.h>

namespace pb::lm {

Architecture describe_llama(const JsonFields& config) {
  Architecture model = llama_like(config);
  for (LayerDescription& layer : model.description.layers) {
    layer.attention().qkv_bias = layer.attention().output_bias = config.flag("attention_bias");
    layer.mlp().bias = config.flag("mlp_bias");
  }
  return model;
}

}  // namespace pb::lm
