// The training loop.
#pragma once

#include <pullback/core/generator.h>
#include <pullback/lm/checkpoint.h>
#include <pullback/lm/data/loader.h>
#include <pullback/nn/schedule.h>
#include <pullback/nn/stepper.h>

#include <chrono>

namespace pb::lm {

struct TrainOptions {
  Schedule schedule;          ///< The rate of each step, and the number of steps.
  Index batch = 16;           ///< Rows in a micro-batch.
  Index accumulate = 1;       ///< Micro-batches in a step, for each rank.
  double weight_decay = 0.1;  ///< Of matrices; biases and the norms' weights do not decay.
  double clip_norm = 1;       ///< 0 for no limit.
  bool recompute = false;
  std::uint64_t seed = 0;  ///< Of the order of the examples, and of any dropout.
  bool pack = false;       ///< See `make_packed_batch`.
  double beta2 = 0.95;
  bool graph = true;  ///< On the GPU, replay steps as CUDA graphs. No result depends on it.
  /// The ranks that share each step. All make the same calls, but only one of them should `save`.
  Communicator world{};
  /// On the GPU, hears after the first step of each op that spends a large share of the time in its general kernel.
  std::function<void(const std::string&)> on_warning{};
};

struct StepRecord {
  Index step = 0;        ///< From 1.
  double loss = 0;       ///< Before the update.
  double grad_norm = 0;  ///< Before clipping. If it is not finite, the update was skipped.
  double lr = 0;
  Index tokens = 0;  ///< Those that count in the loss, over all ranks.
  double seconds = 0;
  Index peak_bytes = 0;  ///< Of the device's tensors, so far.
  Index all_tokens = 0;  ///< Those that the model read, over all ranks: prompts too, but no padding.
};

/// Training has gone wrong for good. In a job, all ranks throw it at the same step.
class Diverged : public Error {
 public:
  using Error::Error;
};

/// Trains a model with AdamW. The GPU never waits for the host, because a step's results are read only once the next
/// step is queued.
class Trainer : Pinned {
 public:
  using StepCallback = std::function<void(const StepRecord&)>;

  /// `on_step` sees each record as it joins the log.
  Trainer(Model model, std::shared_ptr<const Dataset> data, const TrainOptions& options, StepCallback on_step = {});

  Index steps_taken() const { return std::ssize(log_) + (pending_ ? 1 : 0); }
  bool finished() const { return steps_taken() >= options_.schedule.steps; }

  /// Queues the next step. On the GPU, the log stays one step behind until `flush` or the last step.
  /// A loss that is not finite throws `Diverged`, as do ten skipped updates in a row, or all of a shorter run's. The
  /// first call tries the run's largest batch, so that a lack of memory shows at once.
  void step();
  void flush();
  const std::vector<StepRecord>& log() const { return log_; }

  /// Runs other work on the device, such as a validation, in the memory that the steps leave idle. If that runs out,
  /// `work` may be called a second time.
  void between_steps(const std::function<void()>& work) { stepper_.between_steps(work); }
  /// The graphs that are held now. The last step frees them.
  Index graph_count() const { return stepper_.graph_count(); }

  /// The parameters that train, as precisely as they are known: a bf16 one is given by its fp32 master.
  NamedTensors weights();
  /// Overwrites all of those, masters included.
  void set_weights(const NamedTensors& values);

  /// The live tensors of a checkpoint: all that the next step depends on, and the log. A finished run's checkpoint may
  /// do without the optimiser's state.
  NamedTensors checkpoint(bool with_optimizer = true);
  /// The parameters among the tensors of a checkpoint; with `masters`, as `weights` gives them.
  static NamedTensors weights_in(const NamedTensors& checkpoint, bool masters);
  /// Writes the checkpoint. If the weights give a loss that is not finite, it throws and keeps the file.
  void save(const std::filesystem::path& file);
  /// With the data and the options of the trainer that saved it, the run goes on as if it had never stopped.
  void resume(const Checkpoint& checkpoint);

 private:
  using Clock = std::chrono::steady_clock;
  struct Pending {
    StepRecord record;
    Readback loss, grad_norm;
  };

  void record(Pending done);
  NamedTensors state(const Tensor& log, const Tensor& generator, bool with_optimizer);

  Model model_;
  std::shared_ptr<const Dataset> data_;
  TrainOptions options_;
  StepCallback on_step_;
  detail::Loader loader_;
  AdamW optimizer_;
  Stepper stepper_;
  bool has_stepped_ = false;
  Generator generator_;
  std::vector<StepRecord> log_;
  std::optional<Pending> pending_;
  Clock::time_point last_time_;
};

}  // namespace pb::lm
