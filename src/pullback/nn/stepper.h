// A whole training step, for any model and loss: forward, backward and the update.
#pragma once

#include <pullback/core/graph.h>
#include <pullback/core/settings.h>
#include <pullback/nn/accumulator.h>
#include <pullback/nn/module.h>
#include <pullback/nn/optimizer.h>
#include <pullback/ops/running_state.h>

namespace pb {

struct MicroBatch {
  std::vector<Tensor> inputs;  ///< On any device. Some may be undefined.
  Index count = 1;             ///< The items that its loss is a mean over, such as examples or tokens.
};

struct StepperOptions {
  bool accumulate = false;  ///< Whether a step may have several micro-batches. Their sums take memory.
  /// Each shape of inputs runs eagerly once, and is replayed as a CUDA graph from then on, with the same results. The
  /// loss must keep to the rules of a `Graph`: a replay does not call it, so whatever varies must be in a tensor.
  /// Ignored on the CPU, in debug mode, under an observer and with `PULLBACK_NO_CACHE=1`.
  bool graph = false;
  /// The ranks that share each step. All make the same calls, and start from rank 0's trainable parameters.
  Communicator world{};
};

/// Queues training steps, with gradient accumulation, CUDA graphs and the all-reduce of a job. A step whose gradient
/// is not finite, or that throws `OutOfMemory`, changes no parameter, optimiser state or running statistic.
///
///   Stepper stepper(model, optimizer, [&](auto in) { return mse_loss(model(in[0]), in[1]); }, {.graph = true});
///   stepper.step({x, y});
///
/// A graph is a whole step, or with accumulation one micro-batch, and all graphs share one pool of memory. In a job,
/// the last micro-batch sends gradients, and is always eager: NCCL lets an exchange be captured only if all ranks
/// capture it together, and their shapes differ.
class Stepper : Pinned {
 public:
  /// The mean loss of one micro-batch, given copies of its inputs on the model's device.
  using Loss = std::function<Tensor(std::span<const Tensor> inputs)>;
  /// Shapes that come after so many others run eagerly.
  static constexpr Index most_graphs = 32;

  /// The model and the optimiser must outlive it. Between steps, parameters may be frozen and modes changed.
  Stepper(const Module& model, Optimizer& optimizer, Loss loss, StepperOptions options = {});

  /// One update from one batch. In a job, all ranks' batches count equally.
  void step(std::vector<Tensor> inputs);
  /// One update, in which each part counts by its share of all ranks' items, whose number it returns.
  Index step(std::span<const MicroBatch> parts);
  /// Of the last step, on the device. The next overwrites them. If the norm is not finite, the update was skipped.
  const Tensor& loss() const { return loss_; }
  const Tensor& grad_norm() const { return grad_norm_; }

  /// Runs forward and backward with no update, so that a lack of memory for these inputs shows now.
  void dry_run(std::span<const Tensor> inputs);
  /// Runs `work` in the graphs' memory. If that is too little, it lets go of the graphs and runs `work` again.
  void between_steps(const std::function<void()>& work);

  Index graph_count() const;
  /// Frees the graphs and their memory. Later steps are eager.
  void drop_graphs();

 private:
  /// All that a graph fixes, other than addresses.
  struct GraphKey {
    std::vector<Index> inputs;  ///< The dtype, rank and sizes of each.
    std::vector<bool> trainable, training;
    bool deterministic, tf32, unfused;
    KernelPath limit;
    auto operator<=>(const GraphKey&) const = default;
  };
  struct CachedGraph {
    std::vector<Tensor> inputs;  ///< On the device.
    std::optional<Graph> graph;
  };

  GraphKey key_of(std::span<const Tensor> inputs) const;
  std::vector<Tensor> on_device(std::span<const Tensor> inputs) const;
  void retrying(const std::function<void()>& work);
  void run_eagerly(const std::function<void()>& work);
  void run(const MicroBatch& part, bool sends);
  void compute(std::span<const Tensor> inputs, Index count, bool sends);
  void update(const Gradients& gradients, const Tensor& loss);
  std::vector<bool> trainable() const;
  bool accumulates() const { return options_.accumulate || options_.world; }
  void prepare_accumulator();

  NamedTensors parameters_;
  std::vector<const Module*> modules_;
  Optimizer& optimizer_;
  Loss loss_of_;
  StepperOptions options_;
  Tensor loss_, grad_norm_;
  std::unique_ptr<Accumulator> accumulator_;
  std::vector<bool> accumulated_;  ///< The parameters that trained when it was made.
  bool has_sent_ = false;          ///< Whether the other ranks may have seen a part of this step.
  std::optional<GraphPool> pool_;
  std::map<GraphKey, CachedGraph> graphs_;
  detail::StateRollback rollback_;
  int retries_ = 0;
};

namespace detail {

/// In a job, gives up the work of its scope at the next op once the job has ended, so that rank 0 can save at once.
class Interruptible final : Observer, Pinned {
 public:
  explicit Interruptible(Communicator world) : world_(std::move(world)) {
    if (world_ && !is_capturing()) scope_.emplace(static_cast<Observer&>(*this));
  }

 private:
  void before(const OpEvent& /*event*/) override { world_.require_running(); }

  Communicator world_;
  std::optional<ObserverScope> scope_;
};

}  // namespace detail
}  // namespace pb
