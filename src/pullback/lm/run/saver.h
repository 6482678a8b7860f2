// Keeping the last good state of a run. Internal.
#pragma once

#include <pullback/lm/run.h>
#include <pullback/lm/run/divergence.h>
#include <pullback/lm/run/save_policy.h>

#include <atomic>
#include <future>

namespace pb::lm::detail {

/// Saves a trainer's state when that is due, unless its weights have diverged. By time, it copies the state to the
/// host's memory if there is room, and writes the copy while training goes on. It makes no exchange between ranks.
class Saver : Pinned {
 public:
  struct Options : SaveOptions {
    std::optional<Index> every;  ///< Steps between saves, 0 for none; if empty, it saves by time.
    Index examples_in_run = 0;
    /// Follows the writing of each checkpoint, on the same thread, and gets its tensors.
    std::function<void(const NamedTensors&)> on_checkpoint;
    std::function<void(const std::string&)> on_warning;
  };

  /// The trainer's present state is taken to be saved, and is the first that later ones are compared with.
  Saver(Trainer& trainer, Model model, const Dataset& data, const RunFolder& folder, Options options);

  /// Ask before each step. It throws the error of a write that failed in the background.
  bool is_due();
  /// Returns whether a write began.
  bool save();
  /// Leaves the latest good state on the disk: the present one if it can be, or else an earlier one.
  void finish();
  /// The same after an error, when the present state cannot be trusted.
  void keep_earlier();

  Index saved_step() const { return saved_step_; }
  /// Why the latest weights are clearly worse than earlier ones; empty if they are not.
  const std::optional<std::string>& objection() const { return objection_; }
  /// False if the state that was resumed had already diverged, and no later one has recovered. With no good state to
  /// protect, any that is no worse is saved.
  bool has_good_state() const { return has_good_state_; }

 private:
  bool passes();
  bool copy(const NamedTensors& state);
  void write(const NamedTensors& state, Index step);
  void wait();

  Trainer& trainer_;
  Model model_;
  const RunFolder& folder_;
  Options options_;
  DivergenceCheck check_;
  SavePolicy policy_{0, 0};
  std::optional<std::string> objection_;
  bool has_good_state_, passed_ = false;
  double resumed_at_ = 0;  ///< When training last went on, by the clock.
  Index seen_step_, checked_step_ = -1;
  std::atomic<Index> saved_step_;
  NamedTensors copy_;
  std::optional<Index> unwritten_step_;  ///< Of the copy.
  std::future<void> writer_;             ///< Last, so that it ends before what it reads.
};

}  // namespace pb::lm::detail
