#include <pullback/lm/model_files.h>
#include <pullback/lm/tokenizer_config.h>

namespace pb::lm {

ModelFiles::ModelFiles(const ModelSource& source) : base(source.model) {
  if (source.adapter) adapter.emplace(*source.adapter).fit_to(base);
  quant = base.is_quantized() ? Quant::nf4 : source.quant.value_or(adapter ? adapter->base().quant : Quant::none);
}

Model ModelFiles::load(TensorOptions options) const {
  try {
    Model model{base.load_decoder(quant, options), base.tokenizer(), base.stop_tokens()};
    if (adapter) adapter->apply(model.decoder);
    model.decoder.set_training(false);
    return model;
  } catch (OutOfMemory& error) {
    if (quant == Quant::none) error.wrap("", "\n  the model's weights do not fit; try --quant nf4");
    throw;
  }
}

std::optional<ChatTemplate> ModelFiles::own_chat_template(const std::optional<std::filesystem::path>& file) const {
  const std::optional<std::string> recorded = adapter && !file ? adapter->chat_template() : std::nullopt;
  std::optional<ChatTemplate> found;
  if (file) {
    found = ChatTemplate::from_file(*file, base.path());
  } else if (!adapter || !recorded || StoredTemplate::is_in(base.path(), *recorded)) {
    found = ChatTemplate::from_folder(base.path());  // which knows of a variant for tools
  } else {
    found = adapter->has_record() ? ChatTemplate(*recorded, "the adapter's chat template")
                                  : ChatTemplate::from_folder(adapter->path());
    if (found) found->read_special_tokens(base.path());
  }
  if (found && base.checkpoint()) found->take_special_tokens(*base.tokenizer());
  return found;
}

std::optional<ChatTemplate> ModelFiles::chat_template(const std::optional<std::filesystem::path>& file) const {
  std::optional<ChatTemplate> own = own_chat_template(file);
  if (!own && dynamic_cast<const ByteTokenizer*>(base.tokenizer().get())) return ChatTemplate::for_bytes();
  return own;
}

Model load_model(const ModelSource& source, TensorOptions options) { return ModelFiles(source).load(options); }

}  // namespace pb::lm
