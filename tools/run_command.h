// What train and finetune share: options, progress, signals and the summary.
#pragma once

#include <pullback/cli/command.h>
#include <pullback/lm/run.h>

namespace pb::cli {

class Progress;

/// For a setting that a run keeps as a string, but that names a file or a folder.
Option path_option(const std::string& name, std::optional<std::string>& setting, const std::string& help);

/// A flag that gives a setting a value. A resumed run keeps its saved value unless one such flag is given.
Option flag_option(const std::string& name, std::optional<bool>& setting, bool value, const std::string& help);

class RunCommand {
 protected:
  /// `own`, then the options that mean the same in every run.
  std::vector<Option> with_run_options(std::vector<Option> own);
  /// Completes `settings_` and `run_options_` from the command line, before a run is made of them.
  void prepare();
  /// Trains, validates and prints the summary. Returns 0, or the exit status if a signal stopped the run.
  int carry_out(lm::Run& run, std::string_view command);
  /// A line of the results, which goes to standard error under --json.
  void say(const std::string& line) const;

  lm::RunSettings settings_;
  lm::RunOptions run_options_;
  Shared shared_;

 private:
  void show(const lm::StepRecord& record);
  void show(const lm::Validation& validation);
  void print_while_training(const std::string& json);
  int train(lm::Run& run, std::string_view command);
  void summarize(lm::Run& run) const;

  Progress* progress_ = nullptr;  // while steps are being taken
  std::exception_ptr output_error_;
  std::vector<std::string> held_lines_;  // until a stopped run has saved
};

}  // namespace pb::cli
