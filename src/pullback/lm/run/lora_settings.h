// From a run's settings to its adapter's. Internal.
#pragma once

#include <pullback/lm/dataset.h>
#include <pullback/lm/model_files.h>
#include <pullback/lm/run/run_settings.h>

namespace pb::lm {

/// Fills in the --lora settings. One that would change an adapter that is continued is an `InputError`.
LoraConfig choose_lora(RunSettings& settings, const ModelFiles& files);

/// Adds the tokens of `trainable_tokens` to `config`, by default those in `data` that the base never learnt.
void choose_tokens(RunSettings& settings, const ModelFolder& base, const Dataset& data, LoraConfig& config);

}  // namespace pb::lm
