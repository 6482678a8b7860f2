// Qwen3.5: three layers of Gated DeltaNet to one of gated attention, with zero-centered norms.
#include <pullback/lm/families/family.h>

namespace pb::lm {
namespace {

GdnConfig read_gdn(const JsonFields& config) {
  constexpr auto widest = static_cast<Index>(range::head_size.most);
  const GdnConfig m{.heads = size_in(config, "linear_num_key_heads", 16),
                    .value_heads = size_in(config, "linear_num_value_heads", 32),
                    .key_size = size_in(config, "linear_key_head_dim", 128, widest),
                    .value_size = size_in(config, "linear_value_head_dim", 128, widest),
                    .conv_size = size_in(config, "linear_conv_kernel_dim", 4, 8)};
  config.expect(m.value_heads % m.heads == 0, "linear_num_value_heads",
                text("it must be a multiple of the ", m.heads, " key heads"));
  for (const char* key : {"hidden_act", "output_gate_type"}) {
    const std::string name = config.string(key, "silu");
    config.expect(name == "silu" || name == "swish", key, "only silu is supported");
  }
  return m;
}

}  // namespace

Architecture describe_qwen3_5_text(const JsonFields& file) {
  const JsonFields config = with_defaults(file, {{"vocab_size", 248320},
                                                 {"hidden_size", 4096},
                                                 {"intermediate_size", 12288},
                                                 {"num_hidden_layers", 32},
                                                 {"num_attention_heads", 16},
                                                 {"num_key_value_heads", 4},
                                                 {"head_dim", 256},
                                                 {"max_position_embeddings", 32768},
                                                 {"partial_rotary_factor", 0.25},
                                                 {"attn_output_gate", true}});
  config.expect(config.flag("attn_output_gate"), "attn_output_gate", "this family's attention always has the gate");
  const std::vector<bool> full =
      full_attention_layers(config, "linear_attention", size_in(config, "full_attention_interval", 4));
  const GdnConfig gdn = read_gdn(config);
  AttentionConfig attention = read_attention(config);
  // Text has the same position on each axis of M-RoPE, so the `mrope_*` keys change nothing.
  attention.rope = read_rope(config, attention.head_size, /*may_be_partial=*/true);
  attention.qk_norm = attention.output_gate = true;
  attention.qkv_bias = attention.output_bias = config.flag("attention_bias");

  Architecture model = dense_decoder(config);
  model.description.last_norm.zero_centered = true;
  for (Index i = 0; LayerDescription & layer : model.description.layers) {
    layer.norms.zero_centered = true;
    layer.mixer = full[i++] ? MixerConfig(attention) : gdn;
  }
  model.names.prefixes = {"model.language_model.", "model.", "language_model.", ""};
  model.names.adapter_prefixes = {"model.", "model.language_model."};  // as a causal LM, and with the vision tower
  model.names.foreign = {"model.visual.", "visual.", "mtp."};
  return model;
}

Architecture describe_qwen3_5(const JsonFields& file) {
  return text_model_of(file, describe_qwen3_5_text, /*tied=*/false);
}

}  // namespace pb::lm
