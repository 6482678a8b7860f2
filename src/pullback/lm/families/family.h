// Families of Hugging Face models. The family of `"model_type": "NAME"` is a function
//
//   Architecture describe_NAME(const JsonFields& config)
//
// in any source of this folder, where the build finds it. A setting that it would not run exactly must be refused by
// name, with `JsonFields::expect`. Internal.
#pragma once

#include <pullback/lm/families/tensor_names.h>
#include <pullback/lm/model/description.h>
#include <pullback/lm/text/json_fields.h>

#include <functional>
#include <map>

namespace pb::lm {

struct Architecture {
  Description description;
  TensorNames names;
  /// The config says both that the head is tied and that it is not. It is then tied unless the files hold one.
  bool tie_is_disputed = false;
};

/// By `model_type`.
using Families = std::map<std::string, Architecture (*)(const JsonFields&)>;
const Families& families();

/// From a config.json, in the spelling of transformers 4 or 5.
Architecture read_architecture(const JsonFields& config);

// For the families.

/// Adds the keys that `config` lacks, with the values that transformers gives them. Null counts as lacking,
/// except where it is a setting of its own, as for `sliding_window`.
JsonFields with_defaults(JsonFields config, const std::map<std::string, JsonFields::Value>& defaults);

/// Numbers that are refused by name unless they are from 1 to `limit`, or positive.
Index size_in(const JsonFields& fields, const std::string& key, std::optional<Index> fallback = {},
              Index limit = Range::max_size);
double positive_in(const JsonFields& fields, const std::string& key, std::optional<double> fallback = {});

/// `describe` of a multimodal model's `text_config`. `tied` is the default of the outer `tie_word_embeddings`.
Architecture text_model_of(const JsonFields& file, Architecture (*describe)(const JsonFields&), bool tied);

/// The heads and the dropout.
AttentionConfig read_attention(const JsonFields& config);
/// Layers of full attention with no positions and a gated MLP, with no biases. `activation` is the key that names it.
Architecture dense_decoder(const JsonFields& config, const std::string& activation = "hidden_act");
/// For each layer, whether `layer_types` calls it "full_attention" and not `other`. Without that list, every
/// `interval`-th is.
std::vector<bool> full_attention_layers(const JsonFields& config, const std::string& other, Index interval);

/// From `rope_parameters`, or `rope_theta` and `rope_scaling`. Only some families heed `partial_rotary_factor`.
Rope read_rope(const JsonFields& config, Index head_size, bool may_be_partial = false);
/// From `rope`, which is the entry for one type of layer in `rope_parameters`. `theta` is its default.
Rope read_layer_rope(const JsonFields& config, const JsonFields& rope, Index head_size, double theta);

/// What Gemma 3 and 4 share: scaled embeddings, QK-norm, GeGLU, and a norm after each part. The layers that are not
/// `full` have the sliding window. RoPE is left to the caller.
Architecture gemma_like(const JsonFields& file, const std::vector<bool>& full);

/// Layers of attention with RoPE and a gated MLP, with no biases, from the keys that transformers' decoders share.
/// In a family with `use_sliding_window`, `slides` says which layers have the window if `layer_types` does not.
Architecture llama_like(const JsonFields& config, const std::function<bool(Index layer)>& slides = {});

}  // namespace pb::lm
