#include <pullback/check/fallbacks.h>
#include <pullback/lm/trainer.h>

#include <cmath>

namespace pb::lm {
namespace {

constexpr Index log_columns = 6, most_skipped = 10;
/// Past every draw that made the initial weights.
constexpr std::uint64_t first_draw = std::uint64_t{1} << 32;

/// A checkpoint holds only rank 0's generator, so the other ranks derive theirs from the step.
Generator generator_of(int rank, std::uint64_t seed, Index step) {
  return {seed + static_cast<std::uint64_t>(rank) * 0x9E3779B97F4A7C15,
          first_draw * static_cast<std::uint64_t>(step + 1)};
}

/// Matrices decay; vectors do not, nor does a bias of any rank.
NamedTensors select(const Decoder& decoder, bool decaying) {
  NamedTensors parameters = decoder.parameters();
  for (const auto& [name, scale] : decoder.lr_scales()) parameters.erase(name);  // each has a group of its own
  std::erase_if(parameters, [&](const auto& entry) {
    return (entry.second.rank() >= 2 && !entry.first.ends_with("bias")) != decaying;
  });
  return parameters;
}

MicroBatch for_stepper(const Batch& batch) {
  return {{batch.ids, batch.targets, batch.packing.cu_seqlens, batch.packing.positions}, batch.trained};
}

void require_finite(double loss, const char* when, Index step) {
  require<Diverged>(std::isfinite(loss), "training diverged: the loss ", when, " step ", step, " is ", loss);
}

}  // namespace

Trainer::Trainer(Model model, std::shared_ptr<const Dataset> data, const TrainOptions& options, StepCallback on_step)
    : model_(std::move(model)),
      data_(std::move(data)),
      options_(options),
      on_step_(std::move(on_step)),
      loader_(data_, {.batch = options.batch,
                      .accumulate = options.accumulate,
                      .seed = options.seed,
                      .pack = options.pack,
                      .pad = model_.decoder.options().device == Device::cuda,
                      .rank = options.world.rank(),
                      .ranks = options.world.size()}),
      optimizer_(select(model_.decoder, true),
                 {.beta2 = options.beta2, .weight_decay = options.weight_decay, .clip_norm = options.clip_norm}),
      stepper_(model_.decoder, optimizer_,
               [this](std::span<const Tensor> in) {
                 return model_.decoder.loss(in[0], in[1], {.recompute = options_.recompute, .packing = {in[2], in[3]}});
               },
               {.accumulate = options.accumulate > 1, .graph = options.graph, .world = options.world}),
      generator_{options.seed, first_draw} {
  optimizer_.add_group(select(model_.decoder, false), {.weight_decay = 0});
  for (const auto& [name, scale] : model_.decoder.lr_scales()) {
    optimizer_.add_group({{name, model_.decoder.parameters().at(name)}}, {.lr_scale = scale, .weight_decay = 0});
  }
}

void Trainer::step() {
  const Device device = stepper_.loss().device();
  if (!pending_) last_time_ = Clock::now();
  if (const int rank = options_.world.rank(); rank > 0) generator_ = generator_of(rank, options_.seed, steps_taken());
  const Scoped own_numbers(generator(), generator_);
  if (!has_stepped_) {
    if (const auto batch = loader_.largest_after(steps_taken(), options_.schedule.steps)) {
      stepper_.dry_run(for_stepper(*batch).inputs);
    }
  }
  std::vector<MicroBatch> parts;
  for (const Batch& batch : loader_.at(steps_taken())) parts.push_back(for_stepper(batch));
  StepRecord next{.step = steps_taken() + 1};
  next.all_tokens = loader_.tokens_at(steps_taken());
  next.lr = options_.schedule(next.step);

  optimizer_.set_lr(next.lr);
  Fallbacks fallbacks;
  {
    std::optional<ObserverScope> observing;  // only the first step, which is eager in any case
    if (!std::exchange(has_stepped_, true) && options_.on_warning && device == Device::cuda)
      observing.emplace(fallbacks);
    next.tokens = stepper_.step(parts);
  }
  generator_ = generator();

  std::optional<Pending> previous =
      std::exchange(pending_, Pending{next, Readback(stepper_.loss()), Readback(stepper_.grad_norm())});
  if (previous) record(std::move(*previous));
  const auto rehearse = [&] { stepper_.dry_run(std::ranges::max_element(parts, {}, &MicroBatch::count)->inputs); };
  for (const std::string& warning : fallbacks.warnings({.run = rehearse}, device)) options_.on_warning(warning);
  if (finished() || device == Device::cpu) flush();
  if (finished()) stepper_.drop_graphs();
}

void Trainer::flush() {
  if (std::optional<Pending> last = std::exchange(pending_, std::nullopt)) record(std::move(*last));
}

void Trainer::record(Pending done) {
  StepRecord& record = done.record;
  record.loss = done.loss.get().item();
  record.grad_norm = done.grad_norm.get().item();
  const Clock::time_point now = Clock::now();
  record.seconds = std::chrono::duration<double>(now - std::exchange(last_time_, now)).count();
  record.peak_bytes = memory_stats(model_.decoder.options().device).peak;
  require_finite(record.loss, "at", record.step);
  log_.push_back(record);
  if (on_step_) on_step_(record);

  const auto skipped = [](const StepRecord& past) { return !std::isfinite(past.grad_norm); };
  const Index limit = std::clamp<Index>(options_.schedule.steps, 1, most_skipped);
  require<Diverged>(std::ssize(log_) < limit || !std::all_of(log_.end() - limit, log_.end(), skipped),
                    "training diverged: the gradient has not been finite since step ", record.step - limit + 1);
}

NamedTensors Trainer::weights() { return weights_in(checkpoint_tensors(model_.decoder, optimizer_.state()), true); }

NamedTensors Trainer::weights_in(const NamedTensors& checkpoint, bool masters) {
  NamedTensors all;
  for (const auto& [name, tensor] : checkpoint) {
    if (name.starts_with(trainer_prefix)) continue;
    const auto master = checkpoint.find(text(trainer_prefix, "master.", name));
    all[name] = masters && master != checkpoint.end() ? master->second : tensor;
  }
  return all;
}

void Trainer::set_weights(const NamedTensors& values) {
  copy_state(weights(), values);
  copy_state(model_.decoder.parameters(), values, {.allow_missing = true});
}

NamedTensors Trainer::state(const Tensor& log, const Tensor& generator, bool with_optimizer) {
  NamedTensors all = with_optimizer ? optimizer_.state() : NamedTensors();
  all["log"] = log;
  all["generator"] = generator;
  return all;
}

void Trainer::save(const std::filesystem::path& file) {
  flush();
  between_steps([&] {  // No step has tried the weights that the last update made.
    const Untaped untaped;
    const Scoped unused_draws(generator(), generator_);
    const std::vector<Example> first{data_->at(0)};
    const Batch batch = make_batch(first, model_.decoder.options().device);
    require_finite(model_.decoder.loss(batch.ids, batch.targets).item(), "after", steps_taken());
  });
  write_checkpoint(file, model_, checkpoint());
}

NamedTensors Trainer::checkpoint(bool with_optimizer) {
  flush();
  std::vector<double> table;
  for (const StepRecord& r : log_) {
    table.insert(table.end(), {r.loss, r.grad_norm, r.lr, static_cast<double>(r.tokens), r.seconds,
                               static_cast<double>(r.peak_bytes)});
  }
  const Tensor words = tensor({static_cast<Index>(generator_.seed), static_cast<Index>(generator_.draws)});
  return checkpoint_tensors(model_.decoder,
                            state(tensor(table, {std::ssize(log_), log_columns}), words, with_optimizer));
}

void Trainer::resume(const Checkpoint& checkpoint) {
  const Tensor table = empty({checkpoint.trainer_tensor("log").numel() / log_columns, log_columns}, {DType::fp64});
  const Tensor words = empty({2}, {DType::int64});
  const auto is_stored = [&](const auto& entry) { return checkpoint.file().contains(trainer_prefix + entry.first); };
  const bool with_optimizer =
      table.size(0) < options_.schedule.steps || std::ranges::any_of(optimizer_.state(), is_stored);
  checkpoint.restore(model_.decoder, state(table, words, with_optimizer));
  generator_ = {static_cast<std::uint64_t>(words.data<Index>()[0]), static_cast<std::uint64_t>(words.data<Index>()[1])};
  pending_.reset();
  log_.clear();
  for (Index i = 0; i < table.rows(); ++i) {
    const std::span<const double> r = table.row(i);
    log_.push_back({i + 1, r[0], r[1], r[2], convert<Index>(r[3]), r[4], convert<Index>(r[5]), loader_.tokens_at(i)});
  }
}

}  // namespace pb::lm
