// Reads transformers' config.json.
#include <pullback/lm/model/config.h>
#include <pullback/lm/text/json_fields.h>
#include <pullback/ops/attention.h>

namespace pb::lm {
namespace {

Index size_in(const JsonFields& fields, const std::string& key, std::optional<Index> fallback = {},
              Index limit = DecoderConfig::max_size) {
  const Index size = fields.integer(key, fallback);
  fields.expect(size > 0 && size <= limit, key, text("it must be from 1 to ", limit));
  return size;
}

double positive_in(const JsonFields& fields, const std::string& key, std::optional<double> fallback = {}) {
  const double value = fields.number(key, fallback);
  fields.expect(value > 0, key, "it must be positive");
  return value;
}

void read_rope(const JsonFields& fields, DecoderConfig& config) {
  fields.expect(!fields.flag("rope_interleaved"), "rope_interleaved", "these models pair channel i with i + d/2");
  // As in transformers, rope_scaling takes the place of all of rope_parameters.
  const JsonFields parameters = fields.object("rope_parameters");
  const JsonFields rope = fields.is_set("rope_scaling") ? fields.object("rope_scaling") : parameters;
  for (const JsonFields* place : {&fields, &rope}) {
    config.rope_theta = positive_in(*place, "rope_theta", config.rope_theta);
    place->expect(place->number("partial_rotary_factor", 1) == 1, "partial_rotary_factor",
                  "only models that rotate whole heads are supported");
  }
  parameters.expect(parameters.number("rope_theta", config.rope_theta) == config.rope_theta, "rope_theta",
                    text("rope_scaling replaces it with ", config.rope_theta, "; keep only one of the two objects"));
  rope.expect(!rope.has("full_attention"), "full_attention", "settings for each type of layer are not supported");
  const std::string key = rope.has("type") && !rope.has("rope_type") ? "type" : "rope_type";
  const std::string type = rope.string(key, "default");
  rope.expect(type == "llama3" || (type == "default" && (rope.has(key) || !rope.has("factor"))), key,
              "the supported types are default and llama3");
  if (type == "default") return;
  constexpr const char* original = "original_max_position_embeddings";
  const Index context = fields.has(original) ? size_in(fields, original)
                        : rope.has(original) ? size_in(rope, original)
                                             : size_in(fields, "max_position_embeddings");
  const RopeScaling scaling{positive_in(rope, "factor"), positive_in(rope, "low_freq_factor"),
                            positive_in(rope, "high_freq_factor"), context};
  rope.expect(scaling.high_turns > scaling.low_turns, "high_freq_factor", "it must be above low_freq_factor");
  config.rope_scaling = scaling;
}

}  // namespace

DecoderConfig from_transformers(const JsonFields& fields) {
  const std::string type = fields.string("model_type", "");
  fields.expect(type == "llama" || type == "qwen2" || type == "qwen3", "model_type",
                "the supported types are llama, qwen2 and qwen3");
  const std::string activation = fields.string("hidden_act", "silu");
  fields.expect(activation == "silu" || activation == "swish", "hidden_act", "only silu is supported");
  fields.expect(!fields.has("is_causal") || fields.flag("is_causal"), "is_causal",
                "only causal attention is supported");
  fields.expect(!fields.flag("use_sliding_window"), "use_sliding_window", "only full attention is supported");
  for (const std::string& layer : fields.strings("layer_types")) {
    fields.expect(layer == "full_attention", "layer_types", text(layer, " is not supported"));
  }
  fields.expect(!fields.is_set("per_layer_config"), "per_layer_config", "all layers must have the same settings");
  const std::string weights = fields.string("transformers_weights", "model.safetensors");
  fields.expect(weights == "model.safetensors" || weights == "model.safetensors.index.json", "transformers_weights",
                "only model.safetensors and its shards are read");

  DecoderConfig c;
  c.vocabulary = size_in(fields, "vocab_size");
  c.width = size_in(fields, "hidden_size");
  c.ffn = size_in(fields, "intermediate_size");
  c.heads = size_in(fields, "num_attention_heads");
  c.kv_heads = size_in(fields, "num_key_value_heads", c.heads);
  fields.expect(c.heads % c.kv_heads == 0, "num_key_value_heads", text("it must divide the ", c.heads, " heads"));
  constexpr Index widest = ops::Attention::max_head_size;
  c.head_size = fields.integer("head_dim", c.width / c.heads);
  fields.expect(c.head_size >= 2 && c.head_size <= widest && c.head_size % 2 == 0, "head_dim",
                text("a head needs an even number of channels from 2 to ", widest, ", not ", c.head_size));
  c.layers.assign(size_in(fields, "num_hidden_layers", {}, 1 << 16), "attention");
  c.tied = fields.flag("tie_word_embeddings");
  c.norm_eps = positive_in(fields, "rms_norm_eps", c.norm_eps);
  read_rope(fields, c);
  // Qwen2's biases are part of the architecture: no key mentions them.
  c.output_bias = type != "qwen2" && fields.flag("attention_bias");
  c.qkv_bias = type == "qwen2" || c.output_bias;
  c.mlp_bias = type == "llama" && fields.flag("mlp_bias");
  c.qk_norm = type == "qwen3";
  c.attention_dropout = fields.number("attention_dropout", 0);
  return c;
}

}  // namespace pb::lm
