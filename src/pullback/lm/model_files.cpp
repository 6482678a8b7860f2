#include <pullback/lm/model_files.h>

namespace pb::lm {

ModelFiles::ModelFiles(const ModelSource& source) : base(source.model) {
  if (source.adapter) adapter.emplace(*source.adapter).check_fits(base);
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

Model load_model(const ModelSource& source, TensorOptions options) { return ModelFiles(source).load(options); }

}  // namespace pb::lm
