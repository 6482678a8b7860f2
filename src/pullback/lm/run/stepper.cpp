#include <pullback/autograd/observer.h>
#include <pullback/autograd/unfused.h>
#include <pullback/core/capture.h>
#include <pullback/lm/run/stepper.h>

namespace pb::lm::detail {
namespace {

Batch copied_to(Device device, Batch batch) {
  for (Tensor* t : {&batch.ids, &batch.targets, &batch.packing.cu_seqlens, &batch.packing.positions}) {
    if (t->defined()) *t = t->copy({t->dtype(), device});
  }
  return batch;
}

void overwrite(const Batch& to, const Batch& from) {
  assign(to.ids, from.ids);
  assign(to.targets, from.targets);
  if (!to.packing.cu_seqlens.defined()) return;
  assign(to.packing.cu_seqlens, from.packing.cu_seqlens);
  assign(to.packing.positions, from.packing.positions);
}

}  // namespace

Stepper::Stepper(const Decoder& decoder, Optimizer& optimizer, Options options)
    : decoder_(decoder), optimizer_(optimizer), options_(std::move(options)) {
  for (const auto& [name, parameter] : decoder.parameters()) parameters_.push_back(parameter);
  const TensorOptions wide{widened(decoder.options().dtype), decoder.options().device};
  for (Tensor* scalar : {&loss_, &grad_norm_}) *scalar = zeros({}, wide);
  const bool replays = options_.graph && (options_.accumulate || !options_.world);
  if (replays && wide.device == Device::cuda && pb::detail::caches_gpu_memory()) pool_.emplace();
}

Index Stepper::step(std::span<const Batch> parts) {
  require(sums() || parts.size() == 1, "a step without accumulation takes one batch, got ", parts.size());
  Index own = 0;
  for (const Batch& part : parts) own += part.trained;
  const auto total = convert<Index>(options_.world.sum(static_cast<double>(own)));
  const Scoped unsent(has_sent_, false);
  retrying([&] {
    optimizer_.prepare();
    if (!sums()) return run(parts[0], false);
    prepare_sums();
    sums_->begin(own, total);
    Index left = own;
    for (const Batch& part : parts) {
      options_.world.require_running();
      left -= part.trained;
      if (part.trained > 0) run(part, options_.world && left == 0);
    }
    has_sent_ = static_cast<bool>(options_.world);
    assign(grad_norm_, optimizer_.step(sums_->finish()));
    assign(loss_, sums_->loss());
  });
  return total;
}

void Stepper::rehearse(const Batch& batch) {
  const Scoped unused_draws(generator(), generator());
  if (sums()) prepare_sums();
  between_steps([&] {
    Tape tape;
    const Tensor loss = forward(copied_to(loss_.device(), batch));
    if (!sums()) return void(tape.backward(loss));
    sums_->begin(2, 2);  // half of a step, so that nothing is sent
    sums_->add(tape, loss, 1);
  });
}

void Stepper::between_steps(const std::function<void()>& work) {
  retrying([&] { run_eagerly(work); });
}

Index Stepper::graph_count() const {
  return std::ranges::count_if(slots_, [](const auto& entry) { return entry.second.graph.has_value(); });
}

void Stepper::drop_graphs() {
  slots_.clear();
  pool_.reset();
}

// While a pool has graphs it cannot give back segments of the wrong size, so work may fit once they are gone. But an
// exchange cannot be taken back.
void Stepper::retrying(const std::function<void()>& work) {
  constexpr int most_setbacks = 8;
  for (const Generator start = generator();; generator() = start) {
    try {
      return work();
    } catch (const OutOfMemory&) {
      if (slots_.empty() || has_sent_) throw;
    }
    ++setbacks_ < most_setbacks ? slots_.clear() : drop_graphs();
  }
}

void Stepper::run_eagerly(const std::function<void()>& work) const { pool_ ? pool_->lend(work) : work(); }

Stepper::Key Stepper::key_of(const Batch& batch) const {
  const Tensor& offsets = batch.packing.cu_seqlens;
  return {.rows = batch.ids.size(0),
          .length = batch.ids.size(1),
          .offsets = offsets.defined() ? offsets.numel() : 0,
          .training = decoder_.is_training(),
          .deterministic = deterministic(),
          .tf32 = tf32_allowed(),
          .unfused = Unfused::active(),
          .limit = kernel_limit(),
          .trainable = trainable()};
}

std::vector<bool> Stepper::trainable() const {
  std::vector<bool> wanted;
  wanted.reserve(parameters_.size());
  for (const Tensor& parameter : parameters_) wanted.push_back(parameter.wants_grad());
  return wanted;
}

void Stepper::run(const Batch& part, bool sends) {
  const Key key = key_of(part);
  const auto found = slots_.find(key);
  if (!pool_ || sends || found == slots_.end() || debug_mode() || ObserverScope::any()) {
    const Batch inputs = copied_to(loss_.device(), part);
    run_eagerly([&] { compute(inputs, sends); });
    if (pool_ && !sends && std::ssize(slots_) < most_graphs) slots_.try_emplace(key, Slot{inputs, {}});
    return;
  }
  Slot& slot = found->second;
  overwrite(slot.inputs, part);
  if (!slot.graph || !slot.graph->can_replay()) slot.graph = Graph([&] { compute(slot.inputs, false); }, *pool_);
  sums() ? sums_->replay(*slot.graph, part.trained) : optimizer_.replay(*slot.graph);
}

void Stepper::compute(const Batch& inputs, bool sends) {
  const Interruptible until_update(options_.world);  // in a job, the update is made elsewhere
  Tape tape;
  const Tensor loss = forward(inputs);
  has_sent_ = sends;
  if (sums()) return sums_->add(tape, loss, inputs.trained);
  assign(grad_norm_, optimizer_.step(tape.backward(loss)));
  assign(loss_, loss.detached());
}

Tensor Stepper::forward(const Batch& inputs) const {
  return decoder_.loss(inputs.ids, inputs.targets, {.recompute = options_.recompute, .packing = inputs.packing});
}

void Stepper::prepare_sums() {
  if (sums_ && summed_ == trainable()) return;
  slots_.clear();
  sums_.reset();
  sums_ = std::make_unique<Accumulator>(decoder_.parameters(), options_.world);
  summed_ = trainable();
}

}  // namespace pb::lm::detail
