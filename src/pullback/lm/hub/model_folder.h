// A model on the disk.
#pragma once

#include <pullback/lm/checkpoint.h>
#include <pullback/lm/families/tensor_names.h>
#include <pullback/lm/hub/bnb.h>

#include <set>

namespace pb::lm {

/// By full name.
using Shapes = std::map<std::string, Shape, std::less<>>;

/// What an adapter puts in place of parts of its base.
struct Overlay {
  std::optional<Safetensors> file{};
  std::map<std::string, std::string, std::less<>> names{};  ///< From a decoder's name for a tensor to the file's.
  bool unties = false;                                      ///< A tied head becomes a table of its own.
  std::filesystem::path tokenizer{};                        ///< A folder, or empty for the base's.
};

/// Opening reads the configuration and the tokenizer, and checks that the tensors are exactly those that the decoder
/// needs. Whatever is wrong is an `InputError` that names the file.
class ModelFolder {
 public:
  /// See `ModelSource::model`.
  explicit ModelFolder(const std::filesystem::path& name, Overlay overlay = {});

  const std::filesystem::path& path() const { return path_; }
  /// Present if `train` wrote the folder.
  const std::optional<Checkpoint>& checkpoint() const { return checkpoint_; }
  const Description& config() const { return config_; }
  /// How the files name the tensors. The other members use the decoder's names, unless they say so.
  const TensorNames& names() const { return names_; }
  const std::shared_ptr<const Tokenizer>& tokenizer() const { return tokenizer_; }
  /// Where the tokenizer's files are.
  const std::filesystem::path& tokenizer_path() const {
    return overlay_.tokenizer.empty() ? path_ : overlay_.tokenizer;
  }
  /// The most tokens that the model was made to read, or 0 if its files do not say.
  Index max_length() const { return max_length_; }
  /// The EOS ids of generation_config.json, or else of config.json.
  const std::vector<Token>& stop_tokens() const { return stop_tokens_; }
  bool is_quantized() const { return is_quantized_; }
  /// Whether the overlay has parted a head from its embedding.
  bool was_untied() const { return was_untied_; }
  /// config.json contradicts itself on `tie_word_embeddings`, so the stored tensors have decided.
  bool tie_is_disputed() const { return tie_is_disputed_; }
  /// bf16 if the folder's own weights are, and else fp32, which holds F16 exactly too.
  DType dtype() const;

  /// The decoder's tensors, and the weights of its projections among them.
  const Shapes& tensors() const { return tensors_; }
  const Shapes& projections() const { return projections_; }

  /// Placeholders for the tensors of the model's other parts, such as a vision tower, by their names in the files. Only
  /// `load_foreign` reads them. Each keeps its dtype, but one that is stored as NF4 is decoded to `dtype`.
  NamedTensors foreign(DType dtype) const;
  Tensor load_foreign(const std::string& stored, DType dtype) const;

  /// That of a tensor in a model of `dtype`: a few stay at least fp32.
  DType dtype_in(DType dtype, const std::string& name) const { return wide_.contains(name) ? widened(dtype) : dtype; }
  /// Whether a tensor is NF4 under `quant`. In a quantised folder, that is how it is stored.
  bool is_nf4(std::string_view name, Quant quant) const;
  Nf4Tensor load_nf4(const std::string& name, Device device) const;
  /// A tensor that is not stored as NF4.
  Tensor load(std::string_view name, TensorOptions options) const;

  /// Clears the config's `attention_dropout`, for a run that began without it.
  void drop_attention_dropout();
  Decoder load_decoder(Quant quant, TensorOptions options) const;

 private:
  struct Survey;
  Shards open();
  void fit_overlay();
  void find_foreign();
  void check_unused() const;
  /// The file that holds a tensor, and its name there.
  std::pair<const Safetensors&, std::string> locate(std::string_view name) const;

  std::filesystem::path path_;
  Overlay overlay_;
  std::optional<Checkpoint> checkpoint_;
  Description config_;
  TensorNames names_;
  std::vector<Token> stop_tokens_;
  Index max_length_ = 0;
  bool is_quantized_ = false, was_untied_ = false, tie_is_disputed_ = false;
  Shards shards_;  // `open` fills the members above
  std::shared_ptr<const Tokenizer> tokenizer_;
  Shapes tensors_, projections_;
  std::set<std::string> wide_;
  std::map<std::string, StoredNf4, std::less<>> stored_nf4_;
  std::map<std::string, std::optional<StoredNf4>> foreign_;
};

}  // namespace pb::lm
