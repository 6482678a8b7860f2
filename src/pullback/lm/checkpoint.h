// A checkpoint is one safetensors file, so it is replaced whole or not at all. It holds the weights under their own
// names; the decoder's description, the tokenizer and a format version as metadata; and a trainer's state, if any.
#pragma once

#include <pullback/io/safetensors.h>
#include <pullback/lm/model.h>

namespace pb::lm {

/// The file's name in a model's folder.
inline constexpr const char* checkpoint_name = "checkpoint.safetensors";

/// What the names of a trainer's tensors start with.
inline constexpr const char* trainer_prefix = "trainer.";

/// The live tensors of a checkpoint, under their names in it. With a trainer's state, frozen parameters are left out.
NamedTensors checkpoint_tensors(const Decoder& decoder, const NamedTensors& trainer_state = {});
/// Writes those tensors, or a copy of them. It reads none of the model's.
void write_checkpoint(const std::filesystem::path& file, const Model& model, const NamedTensors& tensors);
/// Both of the above.
void save_checkpoint(const std::filesystem::path& file, const Model& model, const NamedTensors& trainer_state = {});

/// An open checkpoint. Whatever is wrong with it is an `InputError` that names the file. `load_model` makes a
/// model of it.
class Checkpoint {
 public:
  /// `path` is the file or its folder.
  explicit Checkpoint(const std::filesystem::path& path);

  const std::filesystem::path& path() const { return file_.path(); }
  const Safetensors& file() const { return file_; }
  Description config() const;
  std::shared_ptr<const Tokenizer> tokenizer() const;

  /// One tensor of the trainer's state, on the CPU.
  Tensor trainer_tensor(std::string_view name) const;
  /// Overwrites the weights and the whole of the trainer's state, or neither.
  void restore(const Decoder& decoder, const NamedTensors& trainer_state) const;

 private:
  const std::string& metadata(const char* key) const;

  Safetensors file_;
};

}  // namespace pb::lm
