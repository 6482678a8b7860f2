#include <pullback/lm/hub/cache.h>
#include <pullback/lm/hub/small_files.h>
#include <pullback/lm/model_files.h>

namespace pb::lm {
namespace {

Overlay overlay_of(const std::optional<Adapter>& adapter, bool with_tokenizer) {
  Overlay overlay = adapter ? adapter->overlay() : Overlay{};
  if (!with_tokenizer) overlay.tokenizer.clear();
  return overlay;
}

}  // namespace

ModelFiles::ModelFiles(const ModelSource& source, bool adapter_tokenizer)
    : adapter(source.adapter), base(source.model, overlay_of(adapter, adapter_tokenizer)) {
  if (adapter) adapter->fit_to(base);
  quant = base.is_quantized() ? Quant::nf4 : source.quant.value_or(trained_on().value_or(Quant::none));
}

std::optional<Quant> ModelFiles::trained_on() const {
  return adapter && adapter->tells_quant() ? std::optional(adapter->base().quant) : std::nullopt;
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

std::optional<StoredTemplate> ModelFiles::adapter_template() const {
  if (!adapter) return std::nullopt;
  const std::string recorded = adapter->base().chat_template.value_or("");
  const bool is_filed = recorded.empty() || StoredTemplate::is_in(adapter->path(), recorded);
  const std::optional<StoredTemplate> found =
      is_filed ? StoredTemplate::read(adapter->path()) : StoredTemplate{recorded, "the adapter's chat template"};
  return found ? std::optional(with_variants(*found, base)) : std::nullopt;
}

std::optional<ChatTemplate> ModelFiles::own_chat_template(const std::optional<std::filesystem::path>& file) const {
  std::optional<ChatTemplate> found;
  if (file) {
    found = find_chat_template(*file, base.tokenizer_path());
  } else {
    std::optional<StoredTemplate> stored = adapter_template();
    if (!stored) stored = StoredTemplate::read(base.path());
    if (stored) found.emplace(*stored).read_special_tokens(base.tokenizer_path());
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
