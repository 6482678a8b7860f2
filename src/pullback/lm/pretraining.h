// Training from scratch: settings and text in, a folder of results out.
#pragma once

#include <pullback/lm/chat/data_source.h>
#include <pullback/lm/run.h>

namespace pb::lm {

class PretrainingRun : public Run {
 public:
  /// Locks the folder, reads the data and makes the model, or takes up the saved run. It also sets deterministic mode.
  PretrainingRun(RunSettings settings, const RunOptions& options);

  Index training_tokens() const { return data_.tokens; }
  /// "path: why", for each file that was left out of the data.
  const std::vector<std::string>& skipped_files() const { return data_.notes.skipped; }
  const DataNotes& data_notes() const { return data_.notes; }

 private:
  struct Data {
    std::shared_ptr<const Tokenizer> tokenizer;
    std::shared_ptr<const Dataset> training, validation;
    Index tokens = 0;
    DataNotes notes;
  };
  Data read_data(const RunOptions& options);

  Data data_;
};

}  // namespace pb::lm
