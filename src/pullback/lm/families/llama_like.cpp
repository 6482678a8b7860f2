#include <pullback/lm/families/family.h>

namespace pb::lm {
namespace {

GluActivation read_activation(const JsonFields& config, const std::string& key) {
  const std::string name = config.string(key, "silu");
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return GluActivation::gelu_tanh;
  config.expect(name == "silu" || name == "swish", key, "only silu and gelu_pytorch_tanh are supported");
  return GluActivation::silu;
}

Index layer_count(const JsonFields& config) { return size_in(config, "num_hidden_layers", {}, 1 << 16); }

void read_windows(const JsonFields& config, const std::function<bool(Index)>& slides,
                  std::vector<LayerDescription>& layers) {
  const bool is_on = config.flag("use_sliding_window");
  config.expect(!is_on || slides, "use_sliding_window", "this family has no sliding window");
  const Index window = is_on && config.has("sliding_window") ? size_in(config, "sliding_window", {}, INT32_MAX) : 0;
  const std::vector<std::string> types = config.strings("layer_types");
  for (const std::string& type : types) {
    config.expect(type == "full_attention" || type == "sliding_attention", "layer_types", type + " is not supported");
    config.expect(type == "full_attention" || window > 0, "layer_types",
                  type + " needs use_sliding_window and a sliding_window");
  }
  if (window == 0) return;
  config.expect(types.empty() || types.size() == layers.size(), "layer_types",
                text("there are ", layers.size(), " layers"));
  for (Index i = 0; i < std::ssize(layers); ++i) {
    if (types.empty() ? slides(i) : types[i] == "sliding_attention") layers[i].attention().window = window;
  }
}

}  // namespace

AttentionConfig read_attention(const JsonFields& config) {
  AttentionConfig m{.heads = size_in(config, "num_attention_heads")};
  m.kv_heads = size_in(config, "num_key_value_heads", m.heads);
  config.expect(m.heads % m.kv_heads == 0, "num_key_value_heads", text("it must divide the ", m.heads, " heads"));
  constexpr auto widest = static_cast<Index>(range::attention_head_size.most);
  m.head_size = config.integer("head_dim", size_in(config, "hidden_size") / m.heads);
  config.expect(m.head_size >= 2 && m.head_size <= widest && m.head_size % 2 == 0, "head_dim",
                text("a head needs an even number of channels from 2 to ", widest, ", not ", m.head_size));
  m.dropout = config.number("attention_dropout", 0);
  config.expect(m.dropout >= 0 && m.dropout < 1, "attention_dropout", "it must be at least 0 and below 1");
  return m;
}

Architecture dense_decoder(const JsonFields& config, const std::string& activation) {
  config.expect(!config.is_set("per_layer_config"), "per_layer_config", "all layers must have the same settings");

  Description d{.vocabulary = size_in(config, "vocab_size"),
                .width = size_in(config, "hidden_size"),
                .last_norm = {positive_in(config, "rms_norm_eps", 1e-6)},
                .tied = config.flag("tie_word_embeddings")};
  const MlpConfig mlp{.inner_width = size_in(config, "intermediate_size"),
                      .activation = read_activation(config, activation)};
  d.layers.assign(layer_count(config), {read_attention(config), mlp, d.last_norm});
  // A model that was saved without its head, by transformers' AutoModel, has no prefix.
  return {d, {.prefixes = {"model.", ""}, .skipped = {"rotary_emb.inv_freq"}}};
}

std::vector<bool> full_attention_layers(const JsonFields& config, const std::string& other, Index interval) {
  const std::vector<std::string> types = config.strings("layer_types");
  std::vector<bool> full(layer_count(config));
  config.expect(!config.has("layer_types") || types.size() == full.size(), "layer_types",
                text("there are ", full.size(), " layers"));
  for (const std::string& type : types) {
    config.expect(type == "full_attention" || type == other, "layer_types", type + " is not supported");
  }
  for (Index i = 0; i < std::ssize(full); ++i) full[i] = types.empty() ? (i + 1) % interval == 0 : types[i] != other;
  return full;
}

Architecture llama_like(const JsonFields& config, const std::function<bool(Index)>& slides) {
  Architecture model = dense_decoder(config);
  std::vector<LayerDescription>& layers = model.description.layers;
  const Rope rope = read_rope(config, layers[0].attention().head_size);
  for (LayerDescription& layer : layers) layer.attention().rope = rope;
  read_windows(config, slides, layers);
  return model;
}

}  // namespace pb::lm
