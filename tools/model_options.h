// The options that choose a model.
#pragma once

#include <pullback/cli/command.h>
#include <pullback/lm/model.h>

namespace pb::cli {

/// --model, --adapter and --quant, then `own`.
inline std::vector<Option> model_options(lm::ModelSource& source, std::vector<Option> own) {
  own.insert(
      own.begin(),
      {option("--model", source.model, "A Hugging Face folder or hub name, or a folder that train wrote").required(),
       option("--adapter", source.adapter, "A LoRA adapter's folder"),
       option("--quant", source.quant, "nf4 or none (default: as the adapter records, else none)")});
  return own;
}

}  // namespace pb::cli
