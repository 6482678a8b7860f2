// All that fine-tuning reads and checks before it loads the weights.
#pragma once

#include <pullback/lm/model_files.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/run_settings.h>

namespace pb::lm {

struct FinetuningInputs {
  /// Reads the records first. It fills in the settings that it needs, and makes their paths absolute.
  static FinetuningInputs read(RunSettings& settings);
  /// Of the configuration and all the weights that a run starts from, the adapter's included.
  std::uint64_t model_fingerprint() const;

  ModelFiles files;
  std::optional<LoraConfig> lora{};                               ///< Absent if all the weights train.
  std::optional<std::string> chat_template{};                     ///< What the result records.
  std::shared_ptr<const RecordDataset> training{}, validation{};  ///< The second is null if nothing is held out.
};

}  // namespace pb::lm
