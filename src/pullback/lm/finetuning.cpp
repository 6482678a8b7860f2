#include <pullback/lm/finetuning.h>
#include <pullback/lm/folders.h>
#include <pullback/lm/merge.h>

// NOLINTBEGIN(bugprone-unchecked-optional-access): the settings are filled before anything reads them.
namespace pb::lm {
namespace {

namespace fs = std::filesystem;

constexpr Index default_batch = 8, default_save_every = 200, most_warmup = 100;
constexpr double default_epochs = 3, beta2 = 0.999;

/// The small models that `train` writes take far larger steps than published ones.
double default_lr(const FinetuningInputs& inputs) {
  return inputs.lora || inputs.files.base.checkpoint() ? 2e-4 : 2e-5;
}

/// An adapter learns little in fewer than about 64 steps, so a small file gets a small batch.
Index batch_for(Index examples) {
  return std::clamp<Index>(static_cast<Index>(default_epochs) * examples / 64, 1, default_batch);
}

/// A model takes its base's tokenizer, licence and the like along, under the same names.
void require_room_for_model(const RunFolder& folder, const fs::path& base) {
  const fs::path out = folder.path();
  std::error_code error;
  for (fs::directory_iterator entry(out, error), end; !error && entry != end; entry.increment(error)) {
    const fs::path name = entry->path().filename();
    const bool is_models = name == "chat_template.jinja" || name == "generation_config.json" ||
                           name == "model.safetensors" || is_there(base / name);
    require<InputError>(!is_models || entry->path() == folder.settings(), out.string(), ": the folder already holds a ",
                        name.string(), ", as the model does; choose another --out");
  }
}

NamedTensors matrices_of(const Adapter& adapter, const Decoder& decoder) {
  NamedTensors all;
  for (const auto& [name, projection] : decoder.projections()) {
    const Lora stored = adapter.load(name);
    if (!stored.a.defined()) continue;
    all[name + ".lora_A.weight"] = stored.a;
    all[name + ".lora_B.weight"] = stored.b;
  }
  return all;
}

}  // namespace

FinetuningRun::FinetuningRun(RunSettings settings, const RunOptions& options)
    : Run(std::move(settings), options, RunKind::finetuning), inputs_(read_inputs(options.resume)) {
  RunSettings& s = settings_;
  const bool sizes_itself = !s.steps && !s.epochs;
  if (!s.steps) set_default(s.epochs, default_epochs);
  set_default(s.batch, sizes_itself ? batch_for(inputs_.training->size() / examples_per_step(1)) : default_batch);
  set_default(s.lr, default_lr(inputs_));
  set_default(s.weight_decay, 0);
  set_default(s.save_every, default_save_every);
  s.pack = s.pack.value_or(true) && inputs_.files.base.config().takes_packing();
  set_default(s.val_every, ceil_div(inputs_.training->size(), examples_per_step(*s.batch)));
  start({load(), inputs_.training, inputs_.validation, "fine-tuning on " + fs::path(*s.data).filename().string(),
         most_warmup, beta2},
        options);
  if (trainer_->steps_taken() > 0) {
    if (writes()) write_result();  // the run may have been killed between its checkpoint and its result
  } else if (const std::optional<Adapter>& adapter = inputs_.files.adapter) {
    trainer_->set_weights(matrices_of(*adapter, model().decoder));
  }
  if (writes()) s.save(folder_.settings());
}

FinetuningInputs FinetuningRun::read_inputs(bool resume) {
  FinetuningInputs inputs = FinetuningInputs::read(settings_);
  if (!resume && !inputs.lora) require_room_for_model(folder_, inputs.files.base.path());
  if (!inputs.lora) detail::check_small_files(inputs.files.base, inputs.chat_template);
  keep_fingerprint(settings_.model_hash, inputs.model_fingerprint(),
                   "--model or --adapter: config.json or the weights differ from those");
  keep_fingerprint(settings_.data_hash, inputs.training->fingerprint(),
                   "--data, the tokenizer or the chat template: the examples differ from those");
  keep_fingerprint(settings_.val_hash, inputs.validation ? inputs.validation->fingerprint() : 0,
                   "--val: the held-out examples differ from those");
  return inputs;
}

Model FinetuningRun::load() const {
  const ModelFolder& base = inputs_.files.base;
  Model model{base.load_decoder(inputs_.files.quant, {*settings_.dtype, *settings_.device}), base.tokenizer(),
              base.stop_tokens()};
  const Scoped seeded(generator(), Generator{*settings_.seed});
  if (inputs_.lora) add_lora(model.decoder, *inputs_.lora);
  return model;
}

void FinetuningRun::write_result() {
  if (inputs_.lora) {
    save_adapter(folder_.path(), trainer_->weights(), *inputs_.lora,
                 {*settings_.model, inputs_.files.quant, inputs_.chat_template});
  } else {
    save_model(folder_.path(), model().decoder, inputs_.files.base, inputs_.chat_template);
  }
}

}  // namespace pb::lm
// NOLINTEND(bugprone-unchecked-optional-access)
