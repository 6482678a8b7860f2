#include <pullback/core/settings.h>
#include <pullback/lm/evaluate.h>
#include <pullback/lm/json_fields.h>
#include <pullback/lm/run.h>

#include <cerrno>
#include <cmath>

// NOLINTBEGIN(bugprone-unchecked-optional-access): the constructors fill the settings before anything reads them.
namespace pb::lm {
namespace {

namespace fs = std::filesystem;

std::string json_number(double value) { return std::isfinite(value) ? to_string(value) : "null"; }

/// The examples that fall to this rank when they are dealt in turn.
struct Share final : Dataset {
  Share(const Dataset& all, const Communicator& world) : all(all), rank(world.rank()), ranks(world.size()) {}
  Index size() const override { return (all.size() + ranks - 1 - rank) / ranks; }
  Example at(Index index) const override { return all.at(index * ranks + rank); }

  const Dataset& all;
  Index rank, ranks;
};

/// The validations in a log, by step. A crash may have cut its last line short.
std::map<Index, Validation> read_validations(const fs::path& log) {
  std::map<Index, Validation> found;
  std::ifstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("{\"after_step\":") || !line.ends_with('}')) continue;
    const JsonFields fields(line, log.string());
    const Index step = fields.integer("after_step");
    found[step] = {step, fields.number("val_loss", NAN), fields.integer("val_tokens")};
  }
  return found;
}

}  // namespace

std::string to_json(const Validation& v) {
  return text("{\"after_step\":", v.step, ",\"val_loss\":", json_number(v.loss), ",\"val_tokens\":", v.tokens, '}');
}

std::string to_json(const StepRecord& r) {
  return text("{\"step\":", r.step, ",\"loss\":", json_number(r.loss), ",\"grad_norm\":", json_number(r.grad_norm),
              ",\"lr\":", json_number(r.lr), ",\"tokens\":", r.tokens,
              ",\"tokens_per_s\":", convert<Index>(static_cast<double>(r.tokens) / r.seconds),
              ",\"peak_mib\":", r.peak_bytes >> 20, '}');
}

Run::Run(RunSettings settings, const RunOptions& options, RunKind kind)
    : world_(options.world), folder_(options.out, options.resume, kind, world_), settings_(std::move(settings)) {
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
  set_default(s.deterministic, deterministic());
  if (!s.device) s.device = s.dtype == DType::fp64 ? Device::cpu : default_device();
  if (world_) {
    // If any rank takes the GPU, one that has none must be an error, and not go on with the CPU.
    const bool uses_gpus = world_.sum(s.device == Device::cuda && s.dtype != DType::fp64 ? 1 : 0) > 0;
    world_.engine(uses_gpus ? Device::cuda : Device::cpu);
  }
  set_default(s.dtype, s.device == Device::cuda ? DType::bf16 : DType::fp32);
  require<InputError>(is_float(*s.dtype), "--dtype must be fp64, fp32 or bf16; got ", *s.dtype);
  if (s.device == Device::cuda) {
    require<InputError>(s.dtype != DType::fp64, "--dtype fp64 runs only on the CPU; use --device cpu");
    require<InputError>(has_cuda(), "--device cuda: there is no usable GPU: ", why_no_cuda());
  }
}

void Run::start(Plan plan, const RunOptions& options) {
  model_ = std::make_unique<Model>(std::move(plan.model));
  validation_ = std::move(plan.validation);
  on_validation_ = options.on_validation;
  title_ = std::move(plan.title);
  RunSettings& s = settings_;
  const auto steps_per_epoch = static_cast<double>(ceil_div(plan.training->size(), examples_per_step(*s.batch)));
  if (s.epochs) set_default(s.steps, convert<Index>(std::ceil(*s.epochs * steps_per_epoch)));
  set_default(s.warmup, std::min(plan.most_warmup, *s.steps / 10));
  s.check();
  s.check_against(world_);
  set_deterministic(*s.deterministic);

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
                              .world = world_};
  trainer_ =
      std::make_unique<Trainer>(*model_, plan.training, training, [this, on_step = options.on_step](auto& record) {
        append_to_log(to_json(record));
        if (on_step) on_step(record);
      });
  if (options.resume) {
    // A run that was killed before its first checkpoint starts again; the log loses what came after the last one.
    if (folder_.has_checkpoint()) trainer_->resume(Checkpoint(folder_.checkpoint()));
    saved_step_ = trainer_->steps_taken();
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
  const auto is_due = [&](Index every) { return every > 0 && trainer_->steps_taken() % every == 0; };
  model_->decoder.set_training();
  try {
    while (!trainer_->finished() && world_.sum(stop && stop() ? 1 : 0) == 0) {
      trainer_->step();
      if (is_due(settings_.val_every.value_or(0)) && !trainer_->finished()) {
        if (const auto result = validate(); result && on_validation_) on_validation_(*result);
      }
      if (is_due(*settings_.save_every)) save();
    }
    model_->decoder.set_training(false);
    save();
  } catch (Error& error) {
    if (saved_step_ > 0 && !folder_.is_deleted()) {
      error.wrap("", text("\n  ", folder_.checkpoint().string(), " still holds step ", saved_step_));
    }
    throw;
  }
}

void Run::save() {
  if (saved_step_ == trainer_->steps_taken()) return;
  trainer_->flush();
  if (writes()) {
    folder_.update([&] { trainer_->save(folder_.checkpoint()); });
    saved_step_ = trainer_->steps_taken();
    if (!std::exchange(settings_.has_saved, true).value_or(false))
      folder_.update([&] { settings_.save(folder_.settings()); });
    folder_.update([&] { write_result(); });
    write_curve();
  }
  world_.sum(0);  // a rank that ended now could take rank 0 with it
  saved_step_ = trainer_->steps_taken();
}

std::optional<Validation> Run::validate() {
  if (!validation_ || validation_->size() == 0) return std::nullopt;
  trainer_->flush();
  Decoder& decoder = model_->decoder;
  const bool was_training = decoder.is_training();
  decoder.set_training(false);
  Evaluation result;
  trainer_->between_steps([&] { result = evaluate(decoder, Share(*validation_, world_), *settings_.batch); });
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
