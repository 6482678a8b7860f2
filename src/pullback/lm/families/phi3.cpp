// Phi-3 and Phi-4: Llama with fused projections, partial RoPE and LongRoPE.
#include <pullback/lm/families/family.h>

namespace pb::lm {

Architecture describe_phi3(const JsonFields& file) {
  JsonFields config = with_defaults(
      file, {{"rms_norm_eps", 1e-5}, {"max_position_embeddings", 4096}, {"original_max_position_embeddings", 4096}});
  for (const char* key : {"resid_pdrop", "embd_pdrop"}) {
    config.expect(config.number(key, 0) == 0, key, "only attention_dropout is supported");
  }
  config.expect(!config.has("layer_types"), "layer_types", "all layers of this family are alike");
  for (const char* key : {"rope_scaling", "rope_parameters"}) {
    JsonFields rope = config.object(key);
    const std::string type = rope.string("rope_type", rope.string("type", ""));
    if (type != "su" && type != "yarn") continue;  // LongRoPE's older names
    rope.set("rope_type", std::string("longrope"));
    config.set_object(key, rope);
  }

  Architecture model = dense_decoder(config);
  AttentionConfig attention = read_attention(config);
  attention.fused_qkv = true;
  attention.rope = read_rope(config, attention.head_size, /*may_be_partial=*/true);
  if (config.has("sliding_window")) attention.window = size_in(config, "sliding_window", {}, INT32_MAX);
  for (LayerDescription& layer : model.description.layers) {
    layer.mixer = attention;
    layer.mlp().fused_gate_up = true;
  }
  return model;
}

}  // namespace pb::lm
