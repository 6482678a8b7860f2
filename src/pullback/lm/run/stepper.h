// The device's part of a training step. Internal.
#pragma once

#include <pullback/autograd/observer.h>
#include <pullback/core/graph.h>
#include <pullback/core/settings.h>
#include <pullback/lm/dataset.h>
#include <pullback/lm/decoder.h>
#include <pullback/nn/accumulator.h>
#include <pullback/nn/optimizer.h>

namespace pb::lm::detail {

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

/// Queues forward, backward and the update. With graphs, each shape of batch runs eagerly once and is replayed from
/// then on, all in one pool of memory; the results are the same. A graph is a whole step, or with accumulation one
/// micro-batch.
///
/// In a job, the last micro-batch sends gradients, and is always eager: NCCL lets an exchange be captured only if all
/// ranks capture it together, and their shapes differ.
class Stepper : Pinned {
 public:
  struct Options {
    bool accumulate = false;  ///< Whether a step may have several micro-batches.
    bool recompute = false;
    bool graph = false;  ///< Ignored on the CPU, in debug mode, under an observer and with `PULLBACK_NO_CACHE=1`.
    Communicator world{};
  };
  /// Shapes that come after so many others run eagerly.
  static constexpr Index most_graphs = 32;

  Stepper(const Decoder& decoder, Optimizer& optimizer, Options options);

  /// The batches are on the CPU, and each counts by its share of all ranks' targets, whose number it returns.
  Index step(std::span<const Batch> parts);
  /// Of the last step, on the device.
  const Tensor& loss() const { return loss_; }
  const Tensor& grad_norm() const { return grad_norm_; }

  /// Takes the memory that a step on this batch would, and changes nothing.
  void rehearse(const Batch& batch);
  /// Runs `work` in the graphs' memory. If that is too little, it lets go of the graphs and runs `work` again.
  void between_steps(const std::function<void()>& work);

  Index graph_count() const;
  /// Frees the graphs and their memory. Later steps are eager.
  void drop_graphs();

 private:
  /// All that a graph fixes, other than addresses.
  struct Key {
    Index rows, length, offsets;
    bool training, deterministic, tf32, unfused;
    KernelPath limit;
    std::vector<bool> trainable;
    auto operator<=>(const Key&) const = default;
  };
  struct Slot {
    Batch inputs;  ///< On the device.
    std::optional<Graph> graph;
  };

  Key key_of(const Batch& batch) const;
  void retrying(const std::function<void()>& work);
  void run_eagerly(const std::function<void()>& work) const;
  void run(const Batch& part, bool sends);
  void compute(const Batch& inputs, bool sends);
  Tensor forward(const Batch& inputs) const;
  std::vector<bool> trainable() const;
  bool sums() const { return options_.accumulate || options_.world; }
  void prepare_sums();

  const Decoder& decoder_;
  Optimizer& optimizer_;
  Options options_;
  std::vector<Tensor> parameters_;
  Tensor loss_, grad_norm_;
  std::unique_ptr<Accumulator> sums_;
  std::vector<bool> summed_;  ///< The parameters that trained when it was made.
  bool has_sent_ = false;     ///< Whether the other ranks may have seen a part of this step.
  std::optional<GraphPool> pool_;
  std::map<Key, Slot> slots_;
  int setbacks_ = 0;
};

}  // namespace pb::lm::detail
