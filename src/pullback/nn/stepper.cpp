#include <pullback/autograd/kernel_run.h>
#include <pullback/autograd/unfused.h>
#include <pullback/core/capture.h>
#include <pullback/nn/stepper.h>

namespace pb {

Stepper::Stepper(const Module& model, Optimizer& optimizer, Loss loss, StepperOptions options)
    : parameters_(model.parameters()),
      modules_(model.modules()),
      optimizer_(optimizer),
      loss_of_(std::move(loss)),
      options_(std::move(options)) {
  require(!parameters_.empty(), "stepper: the model has no parameters");
  TensorOptions wide{DType::fp32, parameters_.begin()->second.device()};
  for (const auto& [name, parameter] : parameters_) wide.dtype = promoted(wide.dtype, parameter.dtype());
  for (Tensor* scalar : {&loss_, &grad_norm_}) *scalar = zeros({}, wide);
  const bool replays = options_.graph && (options_.accumulate || !options_.world);
  if (replays && wide.device == Device::cuda && detail::caches_gpu_memory()) pool_.emplace();
  for (const auto& [name, parameter] : parameters_) {
    if (options_.world && parameter.wants_grad()) options_.world.broadcast(parameter);
  }
}

void Stepper::step(std::vector<Tensor> inputs) { step(std::array{MicroBatch{std::move(inputs)}}); }

Index Stepper::step(std::span<const MicroBatch> parts) {
  require(accumulates() || parts.size() == 1, "stepper: without the option accumulate a step takes one batch, got ",
          parts.size());
  Index own = 0;
  for (const MicroBatch& part : parts) {
    require(part.count >= 0, "stepper: a micro-batch cannot have ", part.count, " items");
    own += part.count;
  }
  const auto total = convert<Index>(options_.world.sum(static_cast<double>(own)));
  const Scoped unsent(has_sent_, false);
  retrying([&] {
    optimizer_.prepare();
    if (!accumulates()) return run(parts[0], false);
    prepare_accumulator();
    accumulator_->begin(own, total);
    Index left = own;
    for (const MicroBatch& part : parts) {
      options_.world.require_running();
      left -= part.count;
      if (part.count > 0) run(part, options_.world && left == 0);
    }
    has_sent_ = static_cast<bool>(options_.world);
    const Gradients& gradients = accumulator_->finish();
    update(gradients, accumulator_->loss());
  });
  return total;
}

void Stepper::dry_run(std::span<const Tensor> inputs) {
  const Scoped unused_draws(generator(), generator());
  const Scoped uncounted(detail::updating_flag(), false);
  if (accumulates()) prepare_accumulator();
  between_steps([&] {
    const std::vector<Tensor> copies = on_device(inputs);
    Tape tape;
    const Tensor loss = loss_of_(copies);
    if (!accumulates()) return void(tape.backward(loss));
    accumulator_->begin(2, 2);  // half of a step, so that nothing is sent
    accumulator_->add(tape, loss, 1);
  });
}

void Stepper::between_steps(const std::function<void()>& work) {
  retrying([&] { run_eagerly(work); });
}

Index Stepper::graph_count() const {
  return std::ranges::count_if(graphs_, [](const auto& entry) { return entry.second.graph.has_value(); });
}

void Stepper::drop_graphs() {
  graphs_.clear();
  pool_.reset();
}

// While a pool has graphs it cannot give back segments of the wrong size, so work may fit once they are gone. But an
// exchange cannot be taken back.
void Stepper::retrying(const std::function<void()>& work) {
  constexpr int most_retries = 8;
  for (const Generator start = generator();; generator() = start) {
    try {
      return rollback_.attempt(work);
    } catch (const OutOfMemory&) {
      if (graphs_.empty() || has_sent_) throw;
    }
    ++retries_ < most_retries ? graphs_.clear() : drop_graphs();
  }
}

void Stepper::run_eagerly(const std::function<void()>& work) {
  if (!pool_) return work();
  rollback_.save_known();  // outside the pool, where the copies would keep graphs from being replayed
  pool_->lend(work);
}

Stepper::GraphKey Stepper::key_of(std::span<const Tensor> inputs) const {
  GraphKey key{{}, trainable(), {}, deterministic(), tf32_allowed(), Unfused::active(), kernel_limit()};
  for (const Module* module : modules_) key.training.push_back(module->is_training());
  for (const Tensor& input : inputs) {
    key.inputs.push_back(input.defined() ? static_cast<Index>(input.dtype()) : -1);
    if (!input.defined()) continue;
    key.inputs.push_back(input.rank());
    key.inputs.insert(key.inputs.end(), input.shape().begin(), input.shape().end());
  }
  return key;
}

std::vector<Tensor> Stepper::on_device(std::span<const Tensor> inputs) const {
  std::vector<Tensor> copies(inputs.begin(), inputs.end());
  for (Tensor& input : copies) {
    if (input.defined()) input = input.copy({input.dtype(), loss_.device()});
  }
  return copies;
}

std::vector<bool> Stepper::trainable() const {
  std::vector<bool> wanted;
  wanted.reserve(parameters_.size());
  for (const auto& [name, parameter] : parameters_) wanted.push_back(parameter.wants_grad());
  return wanted;
}

void Stepper::run(const MicroBatch& part, bool sends) {
  const GraphKey key = key_of(part.inputs);
  const auto found = graphs_.find(key);
  if (!pool_ || sends || found == graphs_.end() || debug_mode() || ObserverScope::any()) {
    const std::vector<Tensor> inputs = on_device(part.inputs);
    run_eagerly([&] { compute(inputs, part.count, sends); });
    if (pool_ && !sends && std::ssize(graphs_) < most_graphs) graphs_.try_emplace(key, CachedGraph{inputs, {}});
    return;
  }
  CachedGraph& cached = found->second;
  for (std::size_t i = 0; i < part.inputs.size(); ++i) {
    if (part.inputs[i].defined()) assign(cached.inputs[i], part.inputs[i]);
  }
  if (!cached.graph || !cached.graph->can_replay()) {
    const auto work = [&] { compute(cached.inputs, part.count, false); };
    cached.graph = Graph([&] { accumulates() ? work() : rollback_.capture_step(work); }, *pool_);
  }
  if (!accumulates()) return optimizer_.replay(*cached.graph);
  rollback_.save_known();  // the rest of the step may yet run out of memory
  accumulator_->replay(*cached.graph, part.count);
}

void Stepper::compute(std::span<const Tensor> inputs, Index count, bool sends) {
  const detail::Interruptible until_update(options_.world);  // in a job, the update is made elsewhere
  Tape tape;
  const Tensor loss = loss_of_(inputs);
  has_sent_ = sends;
  if (accumulates()) return accumulator_->add(tape, loss, count);
  update(tape.backward(loss), loss.detached().reshaped({}));
}

void Stepper::update(const Gradients& gradients, const Tensor& loss) {
  assign(grad_norm_, optimizer_.step(gradients));
  assign(loss_, loss);
  try {
    rollback_.undo_unless_finite(grad_norm_);
  } catch (const OutOfMemory& error) {
    if (is_capturing()) throw;
    fail("stepper: the update was applied, so do not repeat this step\n  ", error.what());
  }
}

void Stepper::prepare_accumulator() {
  if (accumulator_ && accumulated_ == trainable()) return;
  graphs_.clear();
  accumulator_.reset();
  accumulator_ = std::make_unique<Accumulator>(parameters_, options_.world);
  accumulated_ = trainable();
}

}  // namespace pb
