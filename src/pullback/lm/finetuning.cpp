#include <pullback/lm/finetuning.h>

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
  } else if (const NamedTensors exact = inputs_.initial_weights(model().decoder); !exact.empty()) {
    trainer_->set_weights(exact);
  }
  if (writes()) s.save(folder_.settings());
}

FinetuningInputs FinetuningRun::read_inputs(bool resume) {
  FinetuningInputs inputs = FinetuningInputs::read(settings_);
  if (!resume) inputs.check_room(folder_.path());
  keep_fingerprint(settings_.model_hash, inputs.model_fingerprint(),
                   "--model or --adapter: config.json or the weights differ from those");
  keep_fingerprint(settings_.data_hash, inputs.training->fingerprint(),
                   "--data, the tokenizer or the chat template: the examples differ from those");
  keep_fingerprint(settings_.val_hash, inputs.validation ? inputs.validation->fingerprint() : 0,
                   "--val: the held-out examples differ from those");
  return inputs;
}

Model FinetuningRun::load() const {
  const Scoped seeded(generator(), Generator{*settings_.seed});
  return inputs_.load({*settings_.dtype, *settings_.device});
}

void FinetuningRun::write_result() { inputs_.save_result(folder_.path(), trainer_->weights()); }

}  // namespace pb::lm
// NOLINTEND(bugprone-unchecked-optional-access)
