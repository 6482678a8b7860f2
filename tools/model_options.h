// The options that choose a model.
#pragma once

#include <pullback/cli/command.h>
#include <pullback/lm/model_files.h>

namespace pb::cli {

inline constexpr const char* model_help = "A Hugging Face folder or hub name, or a folder that train wrote";
inline constexpr const char* adapter_help = "A LoRA adapter's folder";
inline constexpr const char* quant_help =
    "nf4 or none (default: what the adapter was trained on, if recorded; else none)";
inline constexpr const char* chat_template_help =
    "In place of the model's template: a Jinja file, chatml, a model's folder or hub name, or a tokenizer_config.json";

/// --model, --adapter and --quant, then `own`.
std::vector<Option> model_options(lm::ModelSource& source, std::vector<Option> own);

/// Tells the user which base an adapter has got, where that may not be the one that it was trained on and the user did
/// not choose it with `asked`.
void note_base(const lm::ModelFiles& files, std::optional<lm::Quant> asked);
/// The template of `ModelFiles::chat_template`, with a warning if `name` gives one whose markers are not tokens.
std::optional<lm::ChatTemplate> open_template(const lm::ModelFiles& files,
                                              const std::optional<std::filesystem::path>& name);
/// The files, after `note_base`.
lm::ModelFiles open_model(const lm::ModelSource& source);

}  // namespace pb::cli
