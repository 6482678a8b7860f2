#include <pullback/core/settings.h>
#include <pullback/lm/data/overlap.h>
#include <pullback/lm/evaluate.h>
#include <pullback/lm/run.h>
#include <pullback/lm/run/saver.h>
#include <pullback/nn/launcher.h>
#include <pullback/ops/fp8_support.h>

#include <cerrno>
#include <cmath>

// NOLINTBEGIN(bugprone-unchecked-optional-access): the constructors fill the settings before anything reads them.
namespace pb::lm {
namespace {

/// The examples that fall to this rank when they are dealt in turn.
struct Share final : Dataset {
  Share(const Dataset& all, const Communicator& world) : all(all), rank(world.rank()), ranks(world.size()) {}
  Index size() const override { return (all.size() + ranks - 1 - rank) / ranks; }
  Example at(Index index) const override { return all.at(index * ranks + rank); }

  const Dataset& all;
  Index rank, ranks;
};

}  // namespace

Run::Run(RunSettings settings, const RunOptions& options, RunKind kind)
    : world_(options.world),
      folder_(options.out, options.resume, kind, world_),
      settings_(std::move(settings)),
      kind_(kind),
      options_(options) {
  if (!writes() || !options_.on_warning) options_.on_warning = [](const std::string&) {};
  RunSettings& s = settings_;
  s.check();
  require<InputError>(!s.steps || !s.epochs, "give --steps or --epochs, not both");
  if (options.resume) {
    const RunSettings saved = RunSettings::load(folder_.settings());
    require<InputError>(saved.model.has_value() == (kind == RunKind::finetuning), folder_.path().string(),
                        ": the run there is one of pullback ", saved.model ? "finetune" : "train",
                        "; resume it with that");
    require<InputError>(saved.ranks.value_or(1) == world_.size(),
                        "a run can only be resumed with the number of ranks that it began with, which decides the "
                        "examples of each step\n  it was ",
                        saved.ranks.value_or(1), ", and is now ", world_.size());
    // Only a run that never saved may start again from step 1, since that replaces its result and its log.
    if (!folder_.has_checkpoint()) {
      const bool has_result = !find_model(folder_.path()).empty();
      require<InputError>(!has_result && !saved.has_saved.value_or(false), folder_.path().string(),
                          ": the run cannot be resumed without its ", folder_.checkpoint().filename().string(),
                          has_result
                              ? "\n  to train its result further, give that as --adapter or --model, with another --out"
                              : "\n  put that back, or start a new run with another --out");
    }
    s.inherit(saved);
  }
  s.ranks = world_.size();
  set_default(s.accumulate, 1);
  set_default(s.clip, TrainOptions().clip_norm);
  set_default(s.seed, 0);
  set_default(s.recompute, false);
  set_default(s.fp8, false);
  set_default(s.deterministic, deterministic());
  set_default(s.save_every, RunSettings::by_time);
  const bool wants_any_gpu = !s.device && s.dtype != DType::fp64;
  set_default(s.device, wants_any_gpu ? default_device() : Device::cpu);
  if (world_) {
    // If any rank takes the GPU, one that has none must be an error, and not go on with the CPU.
    const bool uses_gpus = world_.sum(s.device == Device::cuda && s.dtype != DType::fp64 ? 1 : 0) > 0;
    world_.engine(uses_gpus ? Device::cuda : Device::cpu);
  }
  if (wants_any_gpu) pb::detail::refuse_unusable_gpu();
  set_default(s.dtype, s.device == Device::cuda ? DType::bf16 : DType::fp32);
  require<InputError>(is_float(*s.dtype), "--dtype must be fp64, fp32 or bf16; got ", *s.dtype);
  if (s.device == Device::cuda) {
    require<InputError>(s.dtype != DType::fp64, "--dtype fp64 runs only on the CPU; use --device cpu");
    require<InputError>(has_cuda(), "--device cuda: there is no usable GPU: ", why_no_cuda());
  }
  if (*s.fp8) {
    const std::string obstacle = s.device == Device::cpu
                                     ? "fp8 needs a GPU of sm_89 or later, but the run is on the CPU"
                                     : pb::detail::why_no_fp8(TensorOptions{*s.dtype, *s.device});
    require<InputError>(obstacle.empty(), "--fp8: ", obstacle,
                        options.resume ? "\n  to go on without it, add --no-fp8" : "");
  }
}

Run::~Run() = default;

void Run::start(Plan plan, const RunOptions& options) {
  model_ = std::make_unique<Model>(std::move(plan.model));
  validation_ = std::move(plan.validation);
  training_ = plan.training;
  if (kind_ == RunKind::pretraining && validation_) check_held_out(*training_, *validation_);
  title_ = std::move(plan.title);
  RunSettings& s = settings_;
  const auto steps_per_epoch = static_cast<double>(ceil_div(plan.training->size(), examples_per_step(*s.batch)));
  if (s.epochs) set_default(s.steps, convert<Index>(std::ceil(*s.epochs * steps_per_epoch)));
  set_default(s.warmup, std::min(plan.most_warmup, *s.steps / 10));
  s.check();
  s.check_against(world_);
  set_deterministic(*s.deterministic);
  model_->decoder.set_fp8(*s.fp8);

  const TrainOptions training{.schedule = {.peak = *s.lr, .warmup = *s.warmup, .steps = *s.steps},
                              .batch = *s.batch,
                              .accumulate = *s.accumulate,
                              .weight_decay = *s.weight_decay,
                              .clip_norm = *s.clip,
                              .recompute = *s.recompute,
                              .seed = *s.seed,
                              .pack = s.pack.value_or(false),
                              .beta2 = plan.beta2,
                              .graph = s.graph.value_or(true),
                              .world = world_,
                              .on_warning = writes() ? options.on_warning : nullptr};
  trainer_ =
      std::make_unique<Trainer>(*model_, plan.training, training, [this, on_step = options.on_step](auto& record) {
        append_to_log(to_json(record));
        if (on_step) on_step(record);
        if (!std::isfinite(record.grad_norm))
          options_.on_warning(text("step ", record.step, " updated nothing, since its gradient is not finite"));
      });
  if (options.resume) {
    // A run that was killed before its first checkpoint starts again; the log loses what came after the last one.
    if (folder_.has_checkpoint()) trainer_->resume(Checkpoint(folder_.checkpoint()));
    saved_step_ = trainer_->steps_taken();
    require<InputError>(!trainer_->finished() || s.lr == RunSettings::load(folder_.settings()).lr,
                        "--lr: the run has taken all its ", saved_step_,
                        " steps, so a lower rate would change nothing\n  start a new run with another --out");
    if (writes()) restore_log();
  }
  s.has_saved = saved_step_ > 0;
  const std::string own = text(saved_step_), first = world_.broadcast(own);
  require<InputError>(own == first, "this rank starts after step ", own, ", and rank 0 after step ", first,
                      "\n  to resume, all ranks must see the same ", folder_.path().string());
}

void Run::keep_fingerprint(std::optional<std::uint64_t>& saved, std::uint64_t hash, std::string_view difference) {
  require<InputError>(saved.value_or(hash) == hash, difference, " that the run began with");
  saved = hash;
}

void Run::check_held_out(const Dataset& training, const Dataset& held_out) const {
  if (!settings_.val || settings_.val_fraction()) return;
  const auto shared = kind_ == RunKind::pretraining ? detail::shared_text : detail::shared_examples;
  const double share = shared(held_out, training);
  if (share == 0) return;
  const std::string overlap = text("--val: ", std::max<Index>(1, std::llround(100 * share)), "% of ", *settings_.val,
                                   " is also in the training data");
  require<InputError>(options_.resume || (share <= 0.5 && shared(training, held_out) <= 0.5), overlap,
                      ", so its loss would say nothing of new data"
                      "\n  give other data, or a fraction such as --val 0.05 to hold some out");
  options_.on_warning(overlap + ", which lowers its loss");
}

void Run::restore_log() {
  const std::map<Index, Validation> earlier = read_validations(folder_.log());
  std::string lines;
  for (const StepRecord& record : trainer_->log()) {
    lines += to_json(record) + '\n';
    if (const auto found = earlier.find(record.step); found != earlier.end() && record.step < *settings_.steps) {
      lines += to_json(validations_.emplace_back(found->second)) + '\n';
    }
  }
  write_file(folder_.log(), lines);
  write_curve();  // the run may have been killed between its checkpoint and its curve
}

void Run::train(const std::function<bool()>& stop) {
  try {
    if (writes() && !saver_ && !trainer_->finished()) start_saver();
    take_steps(stop);
    finish_saving(&detail::Saver::finish);
    // A rank that ended before this exchange could take rank 0 with it.
    const std::string objection = world_.broadcast(saver_ ? saver_->objection().value_or("") : "");
    require<Diverged>(objection.empty() || !trainer_->finished(), "training diverged: ", objection);
    saved_step_ = convert<Index>(world_.sum(writes() ? static_cast<double>(saved_step_) : 0));
  } catch (Error& error) {
    // A step changes the weights only after its last exchange, so those of the step before a lost one are whole.
    const bool is_lost = dynamic_cast<const JobLost*>(&error) != nullptr;
    try {
      finish_saving(is_lost ? &detail::Saver::finish : &detail::Saver::keep_earlier);
    } catch (const Error& later) {
      if (!folder_.is_deleted()) error.wrap("", text("\n  ", later.what()));
    }
    if (saver_) saved_step_ = saver_->saved_step();
    if (dynamic_cast<const Diverged*>(&error) != nullptr) {
      saved_step_ = convert<Index>(world_.sum(writes() ? static_cast<double>(saved_step_) : 0));
      error.wrap("", what_is_kept());
    } else if (saved_step_ > 0 && !folder_.is_deleted()) {
      error.wrap("", text("\n  ", folder_.checkpoint().string(), " still holds step ", saved_step_));
    }
    throw;
  } catch (...) {
    saver_.reset();  // its writer must not outlive the derived class
    throw;
  }
  if (writes() && trainer_->finished())
    folder_.update([&] { settings_.save_without_absolute_paths(folder_.settings()); });
}

std::string Run::what_is_kept() const {
  if (saved_step_ == 0) return "\n  kept step 0: no later one was found good, so the run has no result";
  const bool is_good = !saver_ || saver_->has_good_state();
  return text("\n  kept step ", saved_step_, is_good ? ", the last that was found good," : ", which is no better,",
              " in ", folder_.path().string());
}

void Run::start_saver() {
  const RunSettings& s = settings_;
  const auto on_checkpoint = [this](const NamedTensors& checkpoint) {
    if (!std::exchange(settings_.has_saved, true).value_or(false)) {
      folder_.update([&] { settings_.save(folder_.settings()); });
    }
    folder_.update([&] { write_result(checkpoint); });
  };
  SaveOptions saving = options_.saving;
  if (result_needs_masters()) saving.most_final_state = INT64_MAX;
  saver_ = std::make_unique<detail::Saver>(
      *trainer_, *model_, *training_, folder_,
      detail::Saver::Options{saving, s.save_every == RunSettings::by_time ? std::nullopt : s.save_every,
                             std::min<Index>(*s.steps, 1024) * std::min<Index>(examples_per_step(*s.batch), 1024),
                             on_checkpoint, options_.on_warning});
}

void Run::take_steps(const std::function<bool()>& stop) {
  model_->decoder.set_training();
  while (!trainer_->finished()) {
    // One exchange settles both: only rank 0 knows when a save is due, and any rank may ask for a stop.
    const double votes = world_.sum((saver_ && saver_->is_due() ? 1 : 0) + (stop && stop() ? 2 : 0));
    if (votes >= 2) break;
    if (votes == 1) {
      trainer_->flush();
      if (saver_ && saver_->save()) write_curve();
      continue;  // a stop may have been asked for meanwhile
    }
    trainer_->step();
    const Index every = settings_.val_every.value_or(0);
    if (every > 0 && trainer_->steps_taken() % every == 0 && !trainer_->finished()) {
      try {
        if (const auto result = validate(); result && options_.on_validation) options_.on_validation(*result);
      } catch (const OutOfMemory&) {  // which has not touched the weights
        finish_saving(&detail::Saver::finish);
        throw;
      }
    }
  }
  model_->decoder.set_training(false);
  trainer_->flush();
}

void Run::finish_saving(void (detail::Saver::*finish)()) {
  if (!saver_) return;
  (saver_.get()->*finish)();
  saved_step_ = saver_->saved_step();
  if (!trainer_->log().empty()) write_curve();
}

std::optional<Validation> Run::validate() {
  if (!validation_ || validation_->size() == 0) return std::nullopt;
  trainer_->flush();
  Decoder& decoder = model_->decoder;
  const bool was_training = decoder.is_training();
  decoder.set_training(false);
  Evaluation result;
  trainer_->between_steps([&] {
    const pb::detail::Interruptible scope(world_);
    result = evaluate(decoder, Share(*validation_, world_), *settings_.batch);
  });
  if (world_.size() > 1) {
    const auto own = static_cast<double>(result.tokens);
    const double tokens = world_.sum(own);
    result = {world_.sum(result.loss * own) / std::max(tokens, 1.0), convert<Index>(tokens)};
  }
  decoder.set_training(was_training);
  validations_.push_back({trainer_->steps_taken(), result.loss, result.tokens});
  append_to_log(to_json(validations_.back()));
  write_curve();
  return validations_.back();
}

void Run::write_curve() const {
  if (writes()) folder_.update([&] { write_file(folder_.curve(), loss_curve(title_, trainer_->log(), validations_)); });
}

void Run::append_to_log(const std::string& line) {
  if (!writes()) return;
  if (!log_.is_open()) log_.open(folder_.log(), std::ios::app);
  log_ << line << '\n' << std::flush;
  if (!log_) fail(folder_.log().string(), ": cannot write it: ", std::generic_category().message(errno));
}

}  // namespace pb::lm
// NOLINTEND(bugprone-unchecked-optional-access)
