#include <pullback/backends/cuda/ttt/ttt_on_chip.h>
#include <pullback/lm/finetuning.h>

// NOLINTBEGIN(bugprone-unchecked-optional-access): the settings are filled before anything reads them.
namespace pb::lm {
namespace {

namespace fs = std::filesystem;

constexpr Index default_batch = 8, most_warmup = 100;
constexpr double default_epochs = 3, beta2 = 0.999;

/// The small models that `train` writes take far larger steps than published ones.
double default_lr(const FinetuningInputs& inputs) {
  return inputs.lora || inputs.files.base.checkpoint() ? 2e-4 : 2e-5;
}

/// An adapter learns little in fewer than about 64 steps, so a small file gets a small batch.
Index batch_for(Index examples) {
  return std::clamp<Index>(static_cast<Index>(default_epochs) * examples / 64, 1, default_batch);
}

/// Unless its state fits on chip, `ttt` on the GPU takes packed sequences in turn, but padded rows side by side.
bool is_faster_padded(const Description& model, TensorOptions options) {
  return options.device == Device::cuda && std::ranges::any_of(model.layers, [&](const LayerDescription& layer) {
           const auto* m = std::get_if<TttConfig>(&layer.mixer);
           return m &&
                  !cuda::ttt_fits_on_chip(options.dtype, m->head_size, m->head_size * m->inter_multi, m->muon_steps);
         });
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
  set_default(s.pack, !is_faster_padded(inputs_.files.base.config(), {*s.dtype, *s.device}));
  set_default(s.val_every, ceil_div(inputs_.training->size(), examples_per_step(*s.batch)));
  start({load(), inputs_.training, inputs_.validation, "fine-tuning on " + fs::path(*s.data).filename().string(),
         most_warmup, beta2},
        options);
  if (trainer_->steps_taken() > 0) {
    // The run may have been killed between its checkpoint and its result.
    if (writes()) write_result(trainer_->checkpoint());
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
  if (inputs.validation) check_held_out(*inputs.training, *inputs.validation);
  return inputs;
}

Model FinetuningRun::load() const {
  const Scoped seeded(generator(), Generator{*settings_.seed});
  return inputs_.load({*settings_.dtype, *settings_.device});
}

bool FinetuningRun::result_needs_masters() const {
  return settings_.dtype == DType::bf16 && (inputs_.lora || inputs_.result_dtype != DType::bf16);
}

void FinetuningRun::write_result(const NamedTensors& checkpoint) const {
  inputs_.save_result(folder_.path(), Trainer::weights_in(checkpoint, result_needs_masters()));
}

}  // namespace pb::lm
// NOLINTEND(bugprone-unchecked-optional-access)
