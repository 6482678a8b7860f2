#include <pullback/lm/families/family.h>

#include <cmath>

namespace pb::lm {

Architecture gemma_like(const JsonFields& file, const std::vector<bool>& full) {
  const JsonFields config = with_defaults(file, {{"hidden_size", 2304},
                                                 {"intermediate_size", 9216},
                                                 {"num_attention_heads", 8},
                                                 {"num_key_value_heads", 4},
                                                 {"head_dim", 256},
                                                 {"hidden_activation", "gelu_pytorch_tanh"},
                                                 {"tie_word_embeddings", true}});
  config.expect(!config.has("attn_logit_softcapping"), "attn_logit_softcapping", "attention's scores cannot be capped");
  const JsonFields ropes = config.object("rope_parameters");
  for (const std::string& key : ropes.keys()) {
    ropes.expect(key == "full_attention" || key == "sliding_attention", key,
                 "this family has an entry for each type of layer");
  }

  Architecture model = dense_decoder(config, "hidden_activation");
  Description& d = model.description;
  d.embedding_scale = std::sqrt(static_cast<double>(d.width));
  if (config.has("final_logit_softcapping")) d.logit_cap = positive_in(config, "final_logit_softcapping");
  for (Index i = 0; LayerDescription & layer : d.layers) {
    layer.post_norms = true;
    layer.attention().qk_norm = true;
    layer.attention().qkv_bias = layer.attention().output_bias = config.flag("attention_bias");
    if (!full[i++]) layer.attention().window = size_in(config, "sliding_window", {}, INT32_MAX);
  }
  return model;
}

}  // namespace pb::lm
