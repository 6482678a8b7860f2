#include <pullback/lm/trainer.h>
#include <pullback/nn/accumulator.h>

#include <cmath>

namespace pb::lm {
namespace {

constexpr Index log_columns = 6, most_skipped = 10;
/// Past every draw that made the initial weights.
constexpr std::uint64_t first_draw = std::uint64_t{1} << 32;

/// Matrices decay; vectors do not, nor does a bias of any rank.
NamedTensors select(NamedTensors parameters, bool decaying) {
  std::erase_if(parameters, [&](const auto& entry) {
    return (entry.second.rank() >= 2 && !entry.first.ends_with("bias")) != decaying;
  });
  return parameters;
}

Index rows_per_step(const TrainOptions& o) {
  require<InputError>(o.batch > 0 && o.accumulate > 0 && o.batch <= INT32_MAX / o.accumulate,
                      "batch and accumulate must be positive, with a product below 2^31; got ", o.batch, " and ",
                      o.accumulate);
  return o.batch * o.accumulate;
}

void require_finite(double loss, const char* when, Index step) {
  require(std::isfinite(loss), "training diverged: the loss ", when, " step ", step, " is ", loss,
          "\n  try a lower learning rate or a longer warm-up");
}

}  // namespace

Trainer::Trainer(Model model, std::shared_ptr<const Dataset> data, const TrainOptions& options, StepCallback on_step)
    : model_(std::move(model)),
      data_(std::move(data)),
      options_(options),
      on_step_(std::move(on_step)),
      shuffler_(data_->size(), rows_per_step(options), options.seed),
      optimizer_(select(model_.decoder.parameters(), true),
                 {.beta2 = options.beta2, .weight_decay = options.weight_decay, .clip_norm = options.clip_norm}),
      generator_{options.seed, first_draw} {
  optimizer_.add_group(select(model_.decoder.parameters(), false), {.weight_decay = 0});
}

std::vector<Batch> Trainer::batches(Index step) {
  const std::span<const Index> chosen = shuffler_.at(step);
  const bool packs = options_.pack && model_.decoder.config().takes_packing();
  std::vector<Batch> made;
  for (Index next = 0; next < std::ssize(chosen);) {
    std::vector<Example> examples;
    while (std::ssize(examples) < options_.batch && next < std::ssize(chosen)) {
      examples.push_back(data_->at(chosen[next++]));
    }
    made.push_back((packs ? make_packed_batch : make_batch)(examples, model_.decoder.options().device));
  }
  return made;
}

void Trainer::step() {
  if (!pending_) last_time_ = Clock::now();
  const Scoped own_numbers(generator(), generator_);
  const std::vector<Batch> parts = batches(steps_taken());
  StepRecord next{.step = steps_taken() + 1};
  next.lr = options_.schedule(next.step);
  for (const Batch& part : parts) next.tokens += part.trained;

  Accumulator total(next.tokens);
  for (const Batch& part : parts) {
    Tape tape;
    const ForwardOptions forward{.recompute = options_.recompute, .packing = part.packing};
    total.add(tape, model_.decoder.loss(part.ids, part.targets, forward), part.trained);
  }
  optimizer_.set_lr(next.lr);
  const Tensor norm = optimizer_.step(total.gradients());
  generator_ = generator();

  std::optional<Pending> previous = std::exchange(pending_, Pending{next, Readback(total.loss()), Readback(norm)});
  if (previous) record(std::move(*previous));
  if (finished() || norm.device() == Device::cpu) flush();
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
  require(std::ssize(log_) < most_skipped || !std::all_of(log_.end() - most_skipped, log_.end(), skipped),
          "training diverged: the gradient has not been finite since step ", record.step - most_skipped + 1);
}

NamedTensors Trainer::weights() {
  const NamedTensors state = optimizer_.state();
  NamedTensors all;
  for (const auto& [name, parameter] : model_.decoder.parameters()) {
    const auto master = state.find("master." + name);
    if (parameter.wants_grad()) all[name] = master == state.end() ? parameter : master->second;
  }
  return all;
}

void Trainer::set_weights(const NamedTensors& values) {
  copy_state(weights(), values);
  copy_state(model_.decoder.parameters(), values, {.allow_missing = true});
}

NamedTensors Trainer::state(const Tensor& log, const Tensor& generator) {
  NamedTensors all = optimizer_.state();
  all["log"] = log;
  all["generator"] = generator;
  return all;
}

void Trainer::save(const std::filesystem::path& file) {
  flush();
  {  // No step has tried the weights that the last update made.
    const Untaped untaped;
    const Scoped unused_draws(generator(), generator_);
    const std::vector<Example> first{data_->at(shuffler_.at(steps_taken())[0])};
    const Batch batch = make_batch(first, model_.decoder.options().device);
    require_finite(model_.decoder.loss(batch.ids, batch.targets).item(), "after", steps_taken());
  }
  std::vector<double> table;
  for (const StepRecord& r : log_) {
    table.insert(table.end(), {r.loss, r.grad_norm, r.lr, static_cast<double>(r.tokens), r.seconds,
                               static_cast<double>(r.peak_bytes)});
  }
  const Tensor words = tensor({static_cast<Index>(generator_.seed), static_cast<Index>(generator_.draws)});
  save_checkpoint(file, model_, state(tensor(table, {std::ssize(log_), log_columns}), words));
}

void Trainer::resume(const Checkpoint& checkpoint) {
  const Tensor table = empty({checkpoint.trainer_tensor("log").numel() / log_columns, log_columns}, {DType::fp64});
  const Tensor words = empty({2}, {DType::int64});
  checkpoint.restore(model_.decoder, state(table, words));
  generator_ = {static_cast<std::uint64_t>(words.data<Index>()[0]), static_cast<std::uint64_t>(words.data<Index>()[1])};
  pending_.reset();
  log_.clear();
  for (Index i = 0; i < table.rows(); ++i) {
    const std::span<const double> r = table.row(i);
    log_.push_back({i + 1, r[0], r[1], r[2], convert<Index>(r[3]), r[4], convert<Index>(r[5])});
  }
}

}  // namespace pb::lm
