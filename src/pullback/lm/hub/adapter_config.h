// PEFT's adapter_config.json. Internal.
#pragma once

#include <pullback/lm/adapter.h>

namespace pb::lm {

/// What PEFT puts before the names of a model's tensors, and after those of its projections.
inline constexpr std::string_view peft_prefix = "base_model.model.", lora_a_suffix = ".lora_A.weight",
                                  lora_b_suffix = ".lora_B.weight";

/// Whether a module's full name is `target`, or ends with a dot and `target`.
bool names_module(std::string_view module, std::string_view target);

/// A setting that would not be followed is an `InputError` that names it.
LoraConfig read_adapter_config(const JsonFields& fields);
/// Where PEFT chose the targets by a pattern or by layer, the tensors in `file` say which they were.
void take_stored_targets(LoraConfig& config, const JsonFields& fields, const Safetensors& file);

std::string adapter_config_json(const LoraConfig& config, const AdapterBase& base);

}  // namespace pb::lm
