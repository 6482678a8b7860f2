// LoRA adapters, in PEFT's format.
#pragma once

#include <pullback/lm/hub/model_folder.h>

namespace pb::lm {

struct LoraConfig {
  Index rank = 16;
  double alpha = 32, dropout = 0;
  bool rank_stabilized = false;  ///< The scale is alpha / sqrt(rank), in place of alpha / rank.
  /// A projection is adapted if its name is one of these, or ends with a dot and one of these.
  std::vector<std::string> targets{"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"};
  /// PEFT's `trainable_token_indices`: tokens whose rows train too. A tied head follows the embedding, and lists none.
  std::vector<Index> embedding_tokens{}, head_tokens{};
  /// PEFT's `modules_to_save`, named as the targets are. They train whole.
  std::vector<std::string> saved_modules{};
  bool keeps_tie = false;  ///< PEFT's `ensure_weight_tying`. Without it, a saved table parts from a tied one.
  bool stores_tables =
      false;  ///< The adapter holds the frozen embedding and head too, as it must if tokens were added.

  double scale() const;
  bool adapts(std::string_view projection) const;
  /// Whether the module or parameter of this full name lies in one of `saved_modules`.
  bool saves(std::string_view name) const;
};

/// What an adapter was trained on.
struct AdapterBase {
  std::string model;  ///< A folder or a hub name.
  Quant quant = Quant::none;
  std::optional<std::string> chat_template{};
  /// Where transformers has the text model: the first of the `adapter_prefixes` in `ModelFolder::names()`.
  std::string prefix = "model.";
};

/// The kinds of projection that this model has: all, as PEFT's `all-linear`,
std::vector<std::string> all_targets(const ModelFolder& model);
/// or those that `LoraConfig` lists and those of the other mixers. The narrow ones of `kda`'s gates are left out.
std::vector<std::string> default_targets(const ModelFolder& model);

/// A target or a token that the model does not have is an `InputError`. No weight is read.
void check_targets(const LoraConfig& config, const ModelFolder& model);

/// Freezes the decoder but for the config's tokens and saved modules, and gives its targets new matrices. No output
/// changes yet. A target or a token that the model does not have is an `InputError`.
void add_lora(const Decoder& decoder, const LoraConfig& config);

/// Writes the adapter's own among `tensors`, which are named as a decoder's `parameters()`, in fp32. The folder gets
/// PEFT's two files, pullback-adapter.json and perhaps chat_template.jinja.
void save_adapter(const std::filesystem::path& folder, const NamedTensors& tensors, const LoraConfig& config,
                  const AdapterBase& base);

/// An open adapter. What is wrong with it, or would not be followed, is an `InputError` that names the file.
class Adapter {
 public:
  /// A folder, or a hub name that is in the Hugging Face cache.
  explicit Adapter(const std::filesystem::path& name);

  const std::filesystem::path& path() const { return path_; }
  const LoraConfig& config() const { return config_; }
  /// Its template is the one that `save_adapter` was given. See `ModelFiles` for those of other trainers.
  const AdapterBase& base() const { return base_; }
  /// Whether `base().quant` is known: `save_adapter` records it, and a base whose name says bnb-4bit is NF4.
  bool tells_quant() const { return tells_quant_; }
  /// Its whole weights and its tokenizer, if it has any. Open the base with this.
  const Overlay& overlay() const { return overlay_; }

  /// Throws unless each tensor has its place in the model and fits it, and none that the config implies is missing.
  /// As in PEFT, targets that the model does not have are then dropped, and `base().prefix` is set.
  void fit_to(const ModelFolder& model);
  /// The matrices A and B of a projection, in fp32 on the CPU; undefined if it has none.
  Lora load(std::string_view projection) const;
  /// The trained rows of `embedding_module` or `head_module`, in the same way.
  Tensor load_rows(std::string_view table) const;
  /// Its tensors for modules that never run, such as `k_proj` in a layer that shares another's keys.
  const std::set<std::string>& unused_tensors() const { return unused_; }
  /// Its tensors outside the text model, such as those of a vision tower.
  const std::set<std::string>& foreign_tensors() const { return foreign_; }
  /// What it changes there: modules whose B is not zero, and tensors that
  /// are not LoRA's. None of them acts on text.
  std::vector<std::string> foreign_changes() const;
  /// `load` for one of those.
  Lora load_foreign(const std::string& module) const;
  /// Overwrites the matrices and rows in a decoder that `add_lora` was given this config, perhaps with more tokens.
  void copy_into(const Decoder& decoder) const;
  /// `add_lora` with the stored values, for a decoder of a folder that it fits.
  void apply(const Decoder& decoder) const;

 private:
  Safetensors open(const std::filesystem::path& folder);
  void read_base(const JsonFields& fields);
  Tensor load_tensor(const std::string& name) const;

  std::filesystem::path path_;
  LoraConfig config_;
  AdapterBase base_;
  bool tells_quant_ = false;
  std::map<std::string, std::string> stored_names_;  // by the name that a text-only model would give each tensor
  Safetensors file_;                                 // `open` fills the members above
  Overlay overlay_;
  std::set<std::string> foreign_, unused_;  // tensors, without PEFT's prefix
};

}  // namespace pb::lm
