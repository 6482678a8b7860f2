#include <pullback/lm/families/family.h>

namespace pb::lm {
namespace {

Index size_in(const JsonFields& fields, const std::string& key, std::optional<Index> fallback = {},
              Index limit = Range::max_size) {
  const Index size = fields.integer(key, fallback);
  fields.expect(size > 0 && size <= limit, key, text("it must be from 1 to ", limit));
  return size;
}

double positive_in(const JsonFields& fields, const std::string& key, std::optional<double> fallback = {}) {
  const double value = fields.number(key, fallback);
  fields.expect(value > 0, key, "it must be positive");
  return value;
}

Yarn read_yarn(const JsonFields& rope, Index original_context) {
  Yarn yarn{.factor = rope.number("factor"),
            .original_context = original_context,
            .beta_fast = positive_in(rope, "beta_fast", 32),
            .beta_slow = positive_in(rope, "beta_slow", 1),
            .mscale = rope.number("mscale", 0),
            .mscale_all_dim = rope.number("mscale_all_dim", 0),
            .truncate = with_defaults(rope, {{"truncate", true}}).flag("truncate")};
  if (rope.has("attention_factor")) yarn.gain = positive_in(rope, "attention_factor");
  return yarn;
}

Rope read_rope(const JsonFields& fields) {
  Rope read;
  fields.expect(!fields.flag("rope_interleaved"), "rope_interleaved", "these models pair channel i with i + d/2");
  // As in transformers, rope_scaling takes the place of all of rope_parameters.
  const JsonFields parameters = fields.object("rope_parameters");
  const JsonFields rope = fields.is_set("rope_scaling") ? fields.object("rope_scaling") : parameters;
  for (const JsonFields* place : {&fields, &rope}) {
    read.theta = positive_in(*place, "rope_theta", read.theta);
    place->expect(place->number("partial_rotary_factor", 1) == 1, "partial_rotary_factor",
                  "only models that rotate whole heads are supported");
  }
  parameters.expect(parameters.number("rope_theta", read.theta) == read.theta, "rope_theta",
                    text("rope_scaling replaces it with ", read.theta, "; keep only one of the two objects"));
  rope.expect(!rope.has("full_attention"), "full_attention", "settings for each type of layer are not supported");
  const std::string key = rope.has("type") && !rope.has("rope_type") ? "type" : "rope_type";
  const std::string type = rope.string(key, "default");
  rope.expect(type == "llama3" || type == "yarn" || (type == "default" && (rope.has(key) || !rope.has("factor"))), key,
              "the supported types are default, llama3 and yarn");
  if (type == "default") return read;
  constexpr const char* original = "original_max_position_embeddings";
  const Index context = fields.has(original) ? size_in(fields, original)
                        : rope.has(original) ? size_in(rope, original)
                                             : size_in(fields, "max_position_embeddings");
  if (type == "yarn") return {.theta = read.theta, .yarn = read_yarn(rope, context)};
  const RopeScaling scaling{positive_in(rope, "factor"), positive_in(rope, "low_freq_factor"),
                            positive_in(rope, "high_freq_factor"), context};
  rope.expect(scaling.high_turns > scaling.low_turns, "high_freq_factor", "it must be above low_freq_factor");
  read.scaling = scaling;
  return read;
}

AttentionConfig read_attention(const JsonFields& config, Index width) {
  AttentionConfig m{.heads = size_in(config, "num_attention_heads"), .rope = read_rope(config)};
  m.kv_heads = size_in(config, "num_key_value_heads", m.heads);
  config.expect(m.heads % m.kv_heads == 0, "num_key_value_heads", text("it must divide the ", m.heads, " heads"));
  constexpr auto widest = static_cast<Index>(range::head_size.most);
  m.head_size = config.integer("head_dim", width / m.heads);
  config.expect(m.head_size >= 2 && m.head_size <= widest && m.head_size % 2 == 0, "head_dim",
                text("a head needs an even number of channels from 2 to ", widest, ", not ", m.head_size));
  m.dropout = config.number("attention_dropout", 0);
  config.expect(m.dropout >= 0 && m.dropout < 1, "attention_dropout", "it must be at least 0 and below 1");
  return m;
}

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

Architecture llama_like(const JsonFields& config, const std::function<bool(Index)>& slides) {
  const std::string activation = config.string("hidden_act", "silu");
  config.expect(activation == "silu" || activation == "swish", "hidden_act", "only silu is supported");
  config.expect(!config.is_set("per_layer_config"), "per_layer_config", "all layers must have the same settings");

  Description d{.vocabulary = size_in(config, "vocab_size"),
                .width = size_in(config, "hidden_size"),
                .last_norm = {positive_in(config, "rms_norm_eps", 1e-6)},
                .tied = config.flag("tie_word_embeddings")};
  d.layers.assign(size_in(config, "num_hidden_layers", {}, 1 << 16),
                  {read_attention(config, d.width), MlpConfig{size_in(config, "intermediate_size")}, d.last_norm});
  read_windows(config, slides, d.layers);
  // A model that was saved without its head, by transformers' AutoModel, has no prefix.
  return {d, {.prefixes = {"model.", ""}, .skipped = {"rotary_emb.inv_freq"}}};
}

}  // namespace pb::lm
