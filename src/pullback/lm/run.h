// What every training run does: it keeps a folder, logs, saves and resumes.
#pragma once

#include <pullback/lm/run/run_folder.h>
#include <pullback/lm/run/run_log.h>
#include <pullback/lm/run/run_settings.h>
#include <pullback/lm/trainer.h>

#include <fstream>

namespace pb::lm {

namespace detail {
class Saver;
}

/// What saving takes from the machine. The defaults suit all but tests.
struct SaveOptions {
  std::function<double()> clock{};       ///< In seconds.
  std::function<Index()> free_memory{};  ///< Of the host, in bytes.
  /// A finished run's checkpoint leaves out an optimiser's state of more bytes than this.
  Index most_final_state = Index{1} << 30;
};

struct RunOptions {
  std::filesystem::path out;  ///< If empty, a new folder under runs/.
  bool resume = false;
  std::string_view default_text;  ///< The data if the settings name none. A resumed run reads its own copy.
  Trainer::StepCallback on_step;
  std::function<void(const Validation&)> on_validation;  ///< Sees those that `Run::train` makes.
  /// The ranks that share the run. All make the same calls and see the same records; only rank 0 writes.
  Communicator world{};
  /// Rank 0's: of held-out data that is partly trained on, a loss that has spiked, a skipped update and a slow kernel.
  std::function<void(const std::string&)> on_warning{};
  SaveOptions saving{};
};

/// See `PretrainingRun` and `FinetuningRun`.
class Run : Pinned {
 public:
  virtual ~Run();

  /// With the defaults filled in.
  const RunSettings& settings() const { return settings_; }
  const RunFolder& folder() const { return folder_; }
  const Model& model() const { return *model_; }
  const Trainer& trainer() const { return *trainer_; }

  /// Trains to the last step, or until `stop` returns true on any rank, and saves. It validates on the way, but
  /// not at the end. Weights that are clearly worse than earlier ones are never saved, and a run that finishes with
  /// such weights throws `Diverged`.
  void train(const std::function<bool()>& stop = {});
  /// The step whose checkpoint and result the folder held when `train` ended; 0 if it held none.
  Index saved_step() const { return saved_step_; }
  /// Scores the held-out data, if there is any, and adds the result to the log and the curve.
  std::optional<Validation> validate();

 protected:
  struct Plan {
    Model model;
    std::shared_ptr<const Dataset> training, validation;  ///< The second may be null.
    std::string title;                                    ///< Of the loss curve.
    Index most_warmup = 0;                                ///< The default warm-up is a tenth of the run, up to this.
    double beta2 = TrainOptions().beta2;
  };

  /// Locks the folder, takes up the saved settings, and fills in the defaults that all runs share.
  Run(RunSettings settings, const RunOptions& options, RunKind kind);
  /// Once the other settings are filled in, makes the trainer or resumes it. It also sets deterministic mode.
  void start(Plan plan, const RunOptions& options);
  /// Writes the run's product from the tensors of a checkpoint, if it is not that already. Another thread may be
  /// training meanwhile.
  virtual void write_result(const NamedTensors& /*checkpoint*/) const {}
  /// Whether it is made of the fp32 masters, which a finished run must then keep.
  virtual bool result_needs_masters() const { return false; }
  /// Refuses a --val that mostly repeats the training data, unless the run is resumed; it warns of a smaller overlap.
  void check_held_out(const Dataset& training, const Dataset& held_out) const;

  /// Records `hash`, unless a resumed run had another. Then the error is `difference` + " that the run began with".
  static void keep_fingerprint(std::optional<std::uint64_t>& saved, std::uint64_t hash, std::string_view difference);
  bool writes() const { return world_.rank() == 0; }
  Index examples_per_step(Index batch) const { return batch * settings_.accumulate.value_or(1) * world_.size(); }

  Communicator world_;
  RunFolder folder_;
  RunSettings settings_;
  std::unique_ptr<Trainer> trainer_;

 private:
  void start_saver();
  void take_steps(const std::function<bool()>& stop);
  void finish_saving(void (detail::Saver::*finish)());
  std::string what_is_kept() const;
  void restore_log();
  void write_curve() const;
  void append_to_log(const std::string& line);

  std::unique_ptr<Model> model_;
  std::shared_ptr<const Dataset> training_, validation_;
  std::vector<Validation> validations_;
  RunKind kind_;
  RunOptions options_;
  std::string title_;
  Index saved_step_ = 0;
  std::ofstream log_;
  std::unique_ptr<detail::Saver> saver_;  ///< On rank 0.
};

}  // namespace pb::lm
