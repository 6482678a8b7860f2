// What every training run does: it keeps a folder, logs, saves and resumes.
#pragma once

#include <pullback/lm/loss_curve.h>
#include <pullback/lm/run_folder.h>
#include <pullback/lm/run_settings.h>
#include <pullback/lm/trainer.h>

#include <fstream>

namespace pb::lm {

struct RunOptions {
  std::filesystem::path out;  ///< If empty, a new folder under runs/.
  bool resume = false;
  std::string_view default_text;  ///< The data if the settings name none. A resumed run reads its own copy.
  Trainer::StepCallback on_step;
  std::function<void(const Validation&)> on_validation;  ///< Sees those that `Run::train` makes.
  /// The ranks that share the run. All make the same calls and see the same records; only rank 0 writes.
  Communicator world{};
};

/// A line of a run's log: a JSON object, in which a number that is not finite is null.
std::string to_json(const StepRecord& record);
std::string to_json(const Validation& validation);

/// See `PretrainingRun` and `FinetuningRun`.
class Run : Pinned {
 public:
  virtual ~Run() = default;

  /// With the defaults filled in.
  const RunSettings& settings() const { return settings_; }
  const RunFolder& folder() const { return folder_; }
  const Model& model() const { return *model_; }
  const Trainer& trainer() const { return *trainer_; }

  /// Trains to the last step, or until `stop` returns true on any rank, and saves. It validates on the way, but
  /// not at the end.
  void train(const std::function<bool()>& stop = {});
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
  /// Writes the run's product, if the checkpoint is not that already.
  virtual void write_result() {}

  /// Records `hash`, unless a resumed run had another. Then the error is `difference` + " that the run began with".
  static void keep_fingerprint(std::optional<std::uint64_t>& saved, std::uint64_t hash, std::string_view difference);
  bool writes() const { return world_.rank() == 0; }
  Index examples_per_step(Index batch) const { return batch * settings_.accumulate.value_or(1) * world_.size(); }

  Communicator world_;
  RunFolder folder_;
  RunSettings settings_;
  std::unique_ptr<Trainer> trainer_;

 private:
  void save();
  void restore_log();
  void write_curve() const;
  void append_to_log(const std::string& line);

  std::unique_ptr<Model> model_;
  std::shared_ptr<const Dataset> validation_;
  std::vector<Validation> validations_;
  std::function<void(const Validation&)> on_validation_;
  std::string title_;
  Index saved_step_ = 0;
  std::ofstream log_;
};

}  // namespace pb::lm
