// Gemma 3: zero-centered norms around each part, and five layers with a sliding window to one with full attention.
#include <pullback/lm/families/family.h>

#include <cmath>

namespace pb::lm {

Architecture describe_gemma3_text(const JsonFields& file) {
  const JsonFields config = with_defaults(file, {{"vocab_size", 262208},
                                                 {"num_hidden_layers", 26},
                                                 {"sliding_window", 4096},
                                                 {"max_position_embeddings", 131072}});
  config.expect(!config.is_set("use_bidirectional_attention"), "use_bidirectional_attention",
                "only causal attention is supported");
  const std::vector<bool> full =
      full_attention_layers(config, "sliding_attention", size_in(config, "sliding_window_pattern", 6));
  Architecture model = gemma_like(config, full);

  const JsonFields ropes = config.object("rope_parameters");
  const bool is_scaled = config.is_set("rope_scaling");
  config.expect(!is_scaled || !ropes.has("full_attention"), "rope_scaling",
                "rope_parameters also describes the full layers; keep only one of the two");
  const Index head_size = model.description.layers[0].attention().head_size;
  const Rope global =
      read_layer_rope(config, is_scaled ? config.object("rope_scaling") : ropes.object("full_attention"), head_size,
                      positive_in(config, "rope_theta", 1e6));
  const Rope local = read_layer_rope(config, ropes.object("sliding_attention"), head_size,
                                     positive_in(config, "rope_local_base_freq", 1e4));

  model.description.last_norm.zero_centered = true;
  for (Index i = 0; LayerDescription & layer : model.description.layers) {
    layer.norms.zero_centered = true;
    layer.attention().rope = full[i++] ? global : local;
    layer.attention().scale = 1 / std::sqrt(positive_in(config, "query_pre_attn_scalar", 256));
  }
  return model;
}

Architecture describe_gemma3(const JsonFields& file) {
  Architecture model = text_model_of(file, describe_gemma3_text, /*tied=*/true);
  file.object("text_config")
      .expect(!model.description.logit_cap, "final_logit_softcapping",
              "transformers ignores it in a multimodal Gemma 3");
  model.names.prefixes = {"language_model.model.", "model.language_model."};
  model.names.adapter_prefixes = {"model.language_model.", "language_model.model."};
  model.names.foreign = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                         "model.multi_modal_projector."};
  return model;
}

}  // namespace pb::lm
