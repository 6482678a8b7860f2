// The options that choose a model.
#pragma once

#include <pullback/cli/command.h>
#include <pullback/lm/model.h>

namespace pb::cli {

inline constexpr const char* model_help = "A Hugging Face folder or hub name, or a folder that train wrote";
inline constexpr const char* adapter_help = "A LoRA adapter's folder";
inline constexpr const char* quant_help = "nf4 or none (default: as the adapter records, else none)";
inline constexpr const char* chat_template_help = "A Jinja file, in place of the model's template";

/// --model, --adapter and --quant, then `own`.
inline std::vector<Option> model_options(lm::ModelSource& source, std::vector<Option> own) {
  own.insert(own.begin(),
             {option("--model", source.model, model_help).required(), option("--adapter", source.adapter, adapter_help),
              option("--quant", source.quant, quant_help)});
  return own;
}

}  // namespace pb::cli
