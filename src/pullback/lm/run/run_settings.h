// The settings of a training run, named as the options of `pullback train` and `pullback finetune` are.
#pragma once

#include <pullback/lm/model.h>
#include <pullback/nn/communicator.h>

#include <filesystem>
#include <optional>
#include <set>

namespace pb::lm {

/// What is left empty takes its default or, when a run is resumed, its saved value.
struct RunSettings {
  // These decide the results, so a resumed run must keep them. Only `lr` may be lowered.
  std::optional<std::string> preset, layers;
  std::vector<MixerFlag> mixer_flags = lm::mixer_flags();
  std::optional<Index> steps, batch, accumulate, seq_len, warmup;
  std::optional<double> epochs, lr, weight_decay, clip;
  std::optional<std::uint64_t> seed;
  std::optional<DType> dtype;
  std::optional<bool> full;
  std::optional<Quant> quant;
  std::optional<Index> lora_rank;
  std::optional<double> lora_alpha, lora_dropout;
  std::optional<std::string> lora_targets, trainable_tokens;
  /// The run sets these: the fingerprints of its tokens, and of the model that it began from.
  std::optional<std::uint64_t> data_hash, val_hash, model_hash;
  /// The run sets these too: the processes that share each step, and whether it has written a checkpoint.
  std::optional<Index> ranks;
  std::optional<bool> has_saved;
  /// The version of the rules by which the run reads its data.
  std::optional<Index> reading;

  // These may change. Files may move, since only their contents count.
  std::optional<std::string> data, val, tokenizer, model, adapter, chat_template;
  std::vector<std::string> more_data;  ///< The paths of the data after the first.
  /// The base as the user named it, the day that chat templates see, and the fields of the records.
  std::optional<std::string> model_name, date, columns;
  std::optional<Index> save_every, val_every;
  /// The default of `save_every`. A saved run records it as no value.
  static constexpr Index by_time = -1;
  std::optional<Device> device;
  std::optional<bool> recompute, deterministic, pack, graph, fp8;

  /// `val`, if it is a number. One outside [0, 1) is an `InputError`.
  std::optional<double> val_fraction() const;
  /// The names that `lora_targets` lists.
  std::set<std::string> lora_target_names() const;

  /// Takes what is empty from `saved`. A setting that must be kept and differs is an `InputError` that names it.
  void inherit(const RunSettings& saved);
  /// A value out of its range is an `InputError` that names it.
  void check() const;
  /// An exchange. A setting that bears on the steps, and differs from rank 0's, is an `InputError` that names it.
  void check_against(const Communicator& world) const;

  void save(const std::filesystem::path& file) const;
  /// The same, with paths that lead from the file's folder: people publish that of a finished run.
  void save_without_absolute_paths(const std::filesystem::path& file) const;
  static RunSettings load(const std::filesystem::path& file);
};

template <class T>
void set_default(std::optional<T>& setting, std::type_identity_t<T> value) {
  if (!setting) setting = std::move(value);
}

}  // namespace pb::lm
