#include "model_options.h"

#include <pullback/lm/prompt.h>

#include "notes.h"

namespace pb::cli {

std::vector<Option> model_options(lm::ModelSource& source, std::vector<Option> own) {
  own.insert(own.begin(),
             {option("--model", source.model, model_help).required(), option("--adapter", source.adapter, adapter_help),
              option("--quant", source.quant, quant_help)});
  return own;
}

void note_base(const lm::ModelFiles& files, std::optional<lm::Quant> asked) {
  const std::optional<lm::Quant> trained_on = files.trained_on();
  if (!files.adapter || trained_on == files.quant || asked == files.quant) return;
  note(text(trained_on ? "the adapter was trained on dense weights"
                       : "the adapter does not record whether its base was quantised",
            files.base.is_quantized() ? "; using NF4 weights, since the folder has no others, whatever --quant is"
                                      : "; using the dense weights, and --quant nf4 changes that"));
}

std::optional<lm::ChatTemplate> open_template(const lm::ModelFiles& files,
                                              const std::optional<std::filesystem::path>& name) {
  std::optional<lm::ChatTemplate> chat = files.chat_template(name);
  if (const auto warning = chat && name ? check_markers(*chat, *files.base.tokenizer(), false) : std::nullopt)
    note(*warning);
  return chat;
}

lm::ModelFiles open_model(const lm::ModelSource& source) {
  lm::ModelFiles files(source);
  note_base(files, source.quant);
  return files;
}

}  // namespace pb::cli
