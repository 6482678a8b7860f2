#include <pullback/lm/run/host_memory.h>
#include <pullback/lm/run/saver.h>

#include <cmath>

namespace pb::lm::detail {
namespace {

Index bytes_of(const NamedTensors& tensors) {
  Index bytes = 0;
  for (const auto& [name, tensor] : tensors) bytes += tensor.bytes();
  return bytes;
}

/// Its memory is not counted among the run's tensors, whose peak the log reports.
Tensor host_buffer_for(const Tensor& tensor) {
  const std::shared_ptr<std::byte[]> memory = std::make_unique_for_overwrite<std::byte[]>(tensor.bytes());
  return borrow(memory.get(), tensor.shape(), {tensor.dtype(), Device::cpu}, memory);
}

}  // namespace

Saver::Saver(Trainer& trainer, Model model, const Dataset& data, const RunFolder& folder, Options options)
    : trainer_(trainer),
      model_(std::move(model)),
      folder_(folder),
      options_(std::move(options)),
      check_(data, options_.examples_in_run),
      has_good_state_(trainer.steps_taken() == 0),
      seen_step_(trainer.steps_taken()),
      saved_step_(seen_step_) {
  if (!options_.clock) {
    options_.clock = [] {
      return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
    };
  }
  if (!options_.free_memory) options_.free_memory = [] { return free_host_memory(); };
  const double began = options_.clock();
  passes();
  if (objection_ && !has_good_state_) options_.on_warning(*objection_ + "; the run had diverged when it was saved");
  resumed_at_ = options_.clock();
  policy_ = SavePolicy(bytes_of(trainer_.checkpoint()), resumed_at_ - began);
}

bool Saver::passes() {
  trainer_.flush();
  if (checked_step_ != trainer_.steps_taken()) {
    std::vector<double> losses;
    trainer_.between_steps([&] { losses = check_.score(model_.decoder); });
    // Weights that overflow make every norm give zeros. Early in pretraining, that loss is as good as any so far.
    const double guessing = std::log(static_cast<double>(model_.decoder.config().vocabulary));
    const bool is_dead = std::ranges::all_of(losses, [&](double loss) { return std::abs(loss - guessing) < 1e-5; });
    objection_ = is_dead ? text("after step ", trainer_.steps_taken(), " the model finds every token equally likely")
                         : check_.judge(std::move(losses), trainer_.log());
    checked_step_ = trainer_.steps_taken();
    has_good_state_ |= !objection_;
    passed_ = has_good_state_ ? !objection_ : check_.is_near_best();
  }
  return passed_;
}

bool Saver::is_due() {
  const Index step = trainer_.steps_taken();
  if (std::exchange(seen_step_, step) == step) return false;
  if (options_.every) return *options_.every > 0 && step % *options_.every == 0;
  policy_.stepped(options_.clock() - resumed_at_);
  if (writer_.valid() &&
      (policy_.must_wait() || writer_.wait_for(std::chrono::seconds(0)) == std::future_status::ready))
    wait();
  resumed_at_ = options_.clock();
  return !writer_.valid() && policy_.is_due();
}

bool Saver::save() {
  trainer_.flush();
  const double began = options_.clock();
  const Index step = trainer_.steps_taken();
  const bool had_passed = passed_;
  bool writes = false;
  if (passes()) {
    const NamedTensors state = trainer_.checkpoint();
    const bool is_copied = !options_.every && copy(state);
    writes = !is_copied || policy_.should_write();
    unwritten_step_ = writes ? std::nullopt : std::optional(step);
    if (writes) policy_.write_began();
    if (!is_copied) {
      write(state, step);
      policy_.write_ended();
    } else if (writes) {
      writer_ = std::async(std::launch::async, [this, step] { write(copy_, step); });
    }
  } else if (objection_ && had_passed) {
    options_.on_warning(*objection_ + "; the run saves nothing more unless it recovers");
  }
  const double now = options_.clock();
  policy_.paused(now - began, passed_);
  resumed_at_ += now - began;
  return writes;
}

bool Saver::copy(const NamedTensors& state) {
  if (copy_.empty()) {
    // A step on the CPU needs its activations' memory back.
    const MemoryStats host = memory_stats(Device::cpu);
    const Index reserved = model_.decoder.options().device == Device::cpu ? host.peak - host.live : 0;
    if (bytes_of(state) > (options_.free_memory() - reserved) / 2) return false;
  }
  unwritten_step_.reset();
  try {
    for (const auto& [name, tensor] : state) {
      Tensor& buffer = copy_[name];
      if (!buffer.defined() || buffer.shape() != tensor.shape()) buffer = host_buffer_for(tensor);
      assign(buffer, tensor.detached());
    }
  } catch (const std::bad_alloc&) {
    copy_.clear();
  }
  return !copy_.empty();
}

void Saver::write(const NamedTensors& state, Index step) {
  folder_.update([&] { write_checkpoint(folder_.checkpoint(), model_, state); });
  saved_step_ = step;
  options_.on_checkpoint(state);
}

void Saver::wait() {
  if (!writer_.valid()) return;
  policy_.write_ended();
  writer_.get();
}

void Saver::finish() {
  wait();  // first, so that no error leaves the writer running
  if (!passes()) return keep_earlier();
  if (saved_step_ != trainer_.steps_taken()) {
    NamedTensors state = trainer_.checkpoint();
    if (trainer_.finished()) {  // no step will read the optimiser's state
      NamedTensors lean = trainer_.checkpoint(false);
      if (bytes_of(state) - bytes_of(lean) > options_.most_final_state) state = std::move(lean);
    }
    policy_.write_began();
    write(state, trainer_.steps_taken());
    policy_.write_ended();
  }
  unwritten_step_.reset();
  copy_.clear();
}

void Saver::keep_earlier() {
  wait();
  if (const std::optional<Index> step = std::exchange(unwritten_step_, std::nullopt)) write(copy_, *step);
  copy_.clear();
}

}  // namespace pb::lm::detail
