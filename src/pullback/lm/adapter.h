// LoRA adapters, in PEFT's format.
#pragma once

#include <pullback/lm/model_folder.h>

namespace pb::lm {

struct LoraConfig {
  Index rank = 16;
  double alpha = 32, dropout = 0;
  bool rank_stabilized = false;  ///< The scale is alpha / sqrt(rank), in place of alpha / rank.
  /// A projection is adapted if its name is one of these, or ends with a dot and one of these.
  std::vector<std::string> targets{"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"};

  double scale() const;
  bool adapts(std::string_view projection) const;
};

/// What an adapter was trained on. PEFT's files have a place only for the first.
struct AdapterBase {
  std::string model;  ///< A folder or a hub name.
  Quant quant = Quant::none;
  std::optional<std::string> chat_template{};
};

/// The kinds of projection that this model has, of those that `LoraConfig` lists and those of the other mixers. The
/// narrow ones of `kda`'s gates are left out.
std::vector<std::string> default_targets(const ModelFolder& model);

/// A target that names no projection of the model is an `InputError`. No weight is read.
void check_targets(const LoraConfig& config, const ModelFolder& model);

/// Freezes the decoder, and gives its targets new matrices, which change no output yet. A target that names no
/// projection is an `InputError`.
void add_lora(const Decoder& decoder, const LoraConfig& config);

/// Writes the LoRA matrices among `tensors`, which are named as a decoder's `parameters()`, in fp32. The folder gets
/// PEFT's two files and pullback-adapter.json.
void save_adapter(const std::filesystem::path& folder, const NamedTensors& tensors, const LoraConfig& config,
                  const AdapterBase& base);

/// An open adapter. What is wrong with it, or beyond plain LoRA, is an `InputError` that names the file.
class Adapter {
 public:
  /// A folder, or a hub name that is in the Hugging Face cache.
  explicit Adapter(const std::filesystem::path& name);

  const std::filesystem::path& path() const { return path_; }
  const LoraConfig& config() const { return config_; }
  const AdapterBase& base() const { return base_; }
  /// Whether `save_adapter` wrote it, so that `base()` tells the quantisation.
  bool has_record() const { return has_record_; }
  /// The one that it records or, with no record, the one that its trainer saved in the folder, which is read now.
  std::optional<std::string> chat_template() const;

  /// Throws unless each matrix belongs to a projection of the model and fits it, and no targeted one lacks a matrix.
  /// As in PEFT, targets that the model does not have are then dropped.
  void fit_to(const ModelFolder& model);
  /// The matrices A and B of a projection, in fp32 on the CPU; undefined if it has none.
  Lora load(std::string_view projection) const;
  /// `add_lora` with the stored values, for a decoder that it fits.
  void apply(const Decoder& decoder) const;

 private:
  Safetensors open(const std::filesystem::path& folder);

  std::filesystem::path path_;
  LoraConfig config_;
  AdapterBase base_;
  bool has_record_ = false;
  Safetensors file_;  // `open` fills the members above
};

}  // namespace pb::lm
