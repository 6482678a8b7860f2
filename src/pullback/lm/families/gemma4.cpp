// Gemma 4 without experts: Gemma 3 with plain norms, larger heads in the full layers, per-layer embeddings, and last
// layers that reuse the keys and values of earlier ones.
#include <pullback/lm/families/family.h>

#include <algorithm>
#include <charconv>

namespace pb::lm {
namespace {

/// What each layer has in place of the config's `head_dim` and `num_key_value_heads`.
std::vector<JsonFields> read_gemma4_heads(const JsonFields& config, const std::vector<bool>& full) {
  std::vector<JsonFields> layers(full.size());
  if (std::ranges::count(config.keys(), "per_layer_config") == 0) {  // as published
    JsonFields global;
    global.set("head_dim",
               size_in(config, "global_head_dim", 512, static_cast<Index>(range::attention_head_size.most)));
    if (config.flag("attention_k_eq_v") && config.has("num_global_key_value_heads")) {
      global.set("num_key_value_heads", size_in(config, "num_global_key_value_heads"));
    }
    for (std::size_t i = 0; i < full.size(); ++i) layers[i] = full[i] ? global : JsonFields();
  }
  const JsonFields listed = config.object("per_layer_config");  // as transformers saves it
  for (const std::string& number : listed.keys()) {
    std::size_t i = full.size();
    const char* end = number.data() + number.size();
    listed.expect(std::from_chars(number.data(), end, i).ptr == end && i < full.size(), number,
                  "there is no such layer");
    layers[i] = listed.object(number);
    for (const std::string& key : layers[i].keys()) {
      layers[i].expect(key == "head_dim" || key == "num_key_value_heads", key,
                       "only head_dim and num_key_value_heads may differ between layers");
    }
  }
  return layers;
}

/// Each of the last layers takes the keys and values of the last layer of its type that has its own.
void share_gemma4_keys(const JsonFields& config, const std::vector<bool>& full, Architecture& model) {
  const Index count = std::ssize(full), first = count - config.integer("num_kv_shared_layers", 0);
  config.expect(first > 0 && first <= count, "num_kv_shared_layers", text("it must be from 0 to ", count - 1));
  std::map<bool, Index> sources;
  for (Index i = 0; i < first; ++i) sources[full[i]] = i;
  for (Index i = first; i < count; ++i) {
    config.expect(sources.contains(full[i]), "num_kv_shared_layers",
                  text("no earlier layer of layer ", i, "'s type has keys of its own"));
    LayerDescription& layer = model.description.layers[i];
    layer.attention().kv_source = sources[full[i]];
    if (config.flag("use_double_wide_mlp")) layer.mlp().inner_width *= 2;
    for (const char* module : {"k_proj.", "v_proj.", "k_norm."}) {  // which the published files hold all the same
      model.names.unused.push_back(text("model.layers.", i, ".self_attn.", module));
    }
  }
}

Rope read_gemma4_rope(const JsonFields& config, bool is_full, Index head_size) {
  if (!config.has("rope_parameters")) {
    return is_full ? Rope{.theta = 1e6, .turning_pairs = head_size / 8} : Rope{.theta = 1e4};
  }
  const JsonFields rope = config.object("rope_parameters").object(is_full ? "full_attention" : "sliding_attention");
  return read_layer_rope(config, rope, head_size, positive_in(rope, "rope_theta"));
}

}  // namespace

Architecture describe_gemma4_text(const JsonFields& file) {
  JsonFields config = with_defaults(file, {{"vocab_size", 262144},
                                           {"num_hidden_layers", 30},
                                           {"sliding_window", 512},
                                           {"max_position_embeddings", 131072},
                                           {"hidden_size_per_layer_input", 256}});
  config.expect(!config.flag("enable_moe_block"), "enable_moe_block", "mixtures of experts are not supported");
  config.expect(config.string("use_bidirectional_attention", "vision") == "vision", "use_bidirectional_attention",
                "only causal attention is supported");
  config.expect(!config.is_set("rope_scaling"), "rope_scaling",
                "this family has rope_parameters for each type of layer");
  std::vector<bool> full = full_attention_layers(config, "sliding_attention", 6);
  full.back() = true;  // whatever `layer_types` says, as in transformers
  const std::vector<JsonFields> heads = read_gemma4_heads(config, full);
  config.erase("per_layer_config");

  Architecture model = gemma_like(config, full);
  Description& d = model.description;
  config.expect(d.layers[0].mlp().activation == GluActivation::gelu_tanh, "hidden_activation",
                "only gelu_pytorch_tanh is supported");
  if (config.integer("hidden_size_per_layer_input", 0) != 0) {
    d.per_layer_embedding = {size_in(config, "vocab_size_per_layer_input", 262144),
                             size_in(config, "hidden_size_per_layer_input")};
  }
  for (std::size_t i = 0; i < full.size(); ++i) {
    AttentionConfig& m = d.layers[i].attention();
    m.head_size = size_in(heads[i], "head_dim", m.head_size);
    m.kv_heads = size_in(heads[i], "num_key_value_heads", m.kv_heads);
    m.rope = read_gemma4_rope(config, full[i], m.head_size);
    m.scale = 1;
    m.value_norm = true;
    m.keys_as_values = full[i] && config.flag("attention_k_eq_v");
    d.layers[i].scalar = true;
  }
  model.names.prefixes = {"model.language_model.", "model.", "language_model.", ""};
  share_gemma4_keys(config, full, model);
  return model;
}

Architecture describe_gemma4(const JsonFields& file) {
  Architecture model = text_model_of(file, describe_gemma4_text, /*tied=*/true);
  model.names.adapter_prefixes = {"model.language_model.", "model."};
  for (const char* part : {"vision_tower.", "embed_vision.", "audio_tower.", "embed_audio."}) {
    model.names.foreign.insert(model.names.foreign.end(), {text("model.", part), part});
  }
  return model;
}

}  // namespace pb::lm
