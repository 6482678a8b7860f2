// Fine-tuning: a model and records in, an adapter or a whole model out.
#pragma once

#include <pullback/lm/model_files.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/run.h>

namespace pb::lm {

/// All that fine-tuning reads and checks before it loads the weights.
struct FinetuningInputs {
  /// Reads the records first. It fills in the settings that it needs, and makes their paths absolute.
  static FinetuningInputs read(RunSettings& settings);

  ModelFiles files;
  std::optional<LoraConfig> lora{};                               ///< Absent if all the weights train.
  std::optional<std::string> chat_template{};                     ///< What the result records.
  std::shared_ptr<const RecordDataset> training{}, validation{};  ///< The second is null if nothing is held out.
};

/// Each checkpoint also leaves the folder a PEFT adapter or, if all the weights train, a model of the base's kind.
class FinetuningRun : public Run {
 public:
  /// Locks the folder, reads the data and loads the model, or takes up the saved run. It also sets deterministic mode.
  FinetuningRun(RunSettings settings, const RunOptions& options);

  const FinetuningInputs& inputs() const { return inputs_; }

 private:
  FinetuningInputs read_inputs(bool resume);
  Model load() const;
  void write_result() final;

  FinetuningInputs inputs_;
};

}  // namespace pb::lm
