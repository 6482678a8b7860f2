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
};

/// By `model_type`.
using Families = std::map<std::string, Architecture (*)(const JsonFields&)>;
const Families& families();

/// From a config.json, in the spelling of transformers 4 or 5.
Architecture read_architecture(const JsonFields& config);

// For the families.

/// Adds the keys that `config` lacks, with the values that transformers gives them. A key that is null stays so.
JsonFields with_defaults(JsonFields config, const std::map<std::string, JsonFields::Value>& defaults);

/// Layers of attention with RoPE and a SwiGLU MLP, with no biases, from the keys that transformers' decoders share.
/// In a family with `use_sliding_window`, `slides` says which layers have the window if `layer_types` does not.
Architecture llama_like(const JsonFields& config, const std::function<bool(Index layer)>& slides = {});

}  // namespace pb::lm
