// A whole training run: settings and text in, a folder of results out.
#pragma once

#include <pullback/lm/evaluate.h>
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
};

/// A line of a run's log: a JSON object, in which a number that is not finite is null.
std::string to_json(const StepRecord& record);

class Run : Pinned {
 public:
  /// Locks the folder, reads the data and makes the model, or takes up the saved run. It also sets deterministic mode.
  Run(RunSettings settings, const RunOptions& options);

  /// With the defaults filled in.
  const RunSettings& settings() const { return settings_; }
  const RunFolder& folder() const { return folder_; }
  const Model& model() const { return model_; }
  const Trainer& trainer() const { return *trainer_; }
  Index training_tokens() const { return data_.tokens; }
  /// "path: why", for each file that was left out of the data.
  const std::vector<std::string>& skipped_files() const { return data_.skipped; }

  /// Trains to the last step, or until `stop` returns true, and saves.
  void train(const std::function<bool()>& stop = {});
  /// Scores the held-out text, if there is any, and adds the result to the log and the curve.
  std::optional<Evaluation> validate();

 private:
  struct Data {
    std::shared_ptr<const Tokenizer> tokenizer;
    std::shared_ptr<const Dataset> training, validation;
    Index tokens = 0;
    std::vector<std::string> skipped;
  };
  Data read_data(const RunOptions& options);
  void save();
  void write_curve(std::optional<double> val_loss = {}) const;
  void append_to_log(const std::string& line);

  RunFolder folder_;
  RunSettings settings_;
  Data data_;
  Model model_;
  std::unique_ptr<Trainer> trainer_;
  Index saved_step_ = 0;
  std::ofstream log_;
};

}  // namespace pb::lm
