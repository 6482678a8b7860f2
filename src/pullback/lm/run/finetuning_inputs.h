// All that fine-tuning reads and checks before it loads the weights.
#pragma once

#include <pullback/lm/model_files.h>
#include <pullback/lm/record_dataset.h>
#include <pullback/lm/run/run_settings.h>
#include <pullback/lm/text/folders.h>

namespace pb::lm {

struct FinetuningInputs {
  /// Reads the records first. It fills in the settings that it needs, and makes their paths absolute. A caller that
  /// will not `train` gets only the files and the examples.
  static FinetuningInputs read(RunSettings& settings, bool train = true);
  /// Of the configuration and all the weights that a run starts from, the adapter's included.
  std::uint64_t model_fingerprint() const;

  /// The model that the run starts from. New LoRA matrices are drawn from this thread's generator.
  Model load(TensorOptions options) const;
  /// Its parameters that train, in fp32, if it has rounded any of them. Otherwise none.
  NamedTensors initial_weights(const Decoder& decoder) const;

  /// An `InputError` if the result would overwrite a file in `out`, or take one for its own.
  void check_room(const std::filesystem::path& out) const;
  /// Writes the adapter or the model, from the parameters that train.
  void save_result(const std::filesystem::path& out, const NamedTensors& weights) const;

  ModelFiles files;
  std::optional<LoraConfig> lora{};                               ///< Absent if all the weights train.
  std::shared_ptr<const RecordDataset> training{}, validation{};  ///< The second is null if nothing is held out.
  std::optional<Token> turn_end{};                                ///< The chat template's marker: see `end_of_turn`.
  std::vector<std::string> warnings{};                            ///< For the user.
  DataNotes notes{};                                              ///< Of the records.
  std::string base_name{};                                        ///< What an adapter calls its base.
  DType result_dtype = DType::fp32;                               ///< Of a whole model's weights.
  SmallFiles small_files{};                                       ///< What the result holds beside them.
};

}  // namespace pb::lm
