#include <pullback/lm/families/family.h>
#include <pullback/lm/hub/adapter_names.h>
#include <pullback/lm/hub/cache.h>
#include <pullback/lm/hub/fitted_tokenizer.h>
#include <pullback/lm/hub/model_folder.h>
#include <pullback/lm/hub/other_weights.h>
#include <pullback/lm/text/folders.h>
#include <pullback/lm/text/naming.h>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

/// A multimodal model's config.json may have a key only among those of its text model.
JsonFields holder_of(const JsonFields& config, const std::string& key) {
  return !config.has(key) && config.has_object("text_config") ? config.object("text_config") : config;
}

std::vector<Token> read_stop_tokens(const fs::path& folder, const JsonFields& config, Index vocabulary) {
  const JsonFields generation = JsonFields::read_if_there(folder / "generation_config.json");
  std::vector<Token> tokens;
  constexpr const char* key = "eos_token_id";
  for (const Index id : (generation.has(key) ? generation : holder_of(config, key)).integers(key)) {
    if (id >= 0 && id < vocabulary) tokens.push_back(static_cast<Token>(id));  // no other can be drawn
  }
  return tokens;
}

Tensor converted(const Tensor& tensor, TensorOptions options) {
  return tensor.options() == options ? tensor : tensor.copy(options);
}

struct StoredWeights : WeightSource {
  StoredWeights(const ModelFolder& folder, Quant quant, TensorOptions options)
      : WeightSource(options), folder(folder), quant(quant) {}

  Tensor weight(const std::string& name, const Shape& /*shape*/, Initial initial) override {
    return folder.load(name, options_for(initial));
  }
  Projection projection(const std::string& name, const Shape& shape, Initial initial, const Tensor& bias) override {
    if (!folder.is_nf4(name, quant)) return WeightSource::projection(name, shape, initial, bias);
    return {folder.load_nf4(name, options.device), options.dtype, bias};
  }

  const ModelFolder& folder;
  Quant quant;
};

}  // namespace

/// Checks and lists what a decoder asks for, and gives it stand-ins that take no memory.
struct ModelFolder::Survey : WeightSource {
  explicit Survey(ModelFolder& folder) : WeightSource({}), folder(folder) {}

  Tensor weight(const std::string& name, const Shape& shape, Initial initial) override {
    const auto [file, stored] = folder.locate(name);
    if (!folder.is_nf4(name, Quant::none)) {
      require<InputError>(is_float(file.dtype(stored)) && file.shape(stored) == shape, file.path().native(), ": ",
                          stored, " must be a float tensor of shape ", shape, " for this configuration, got ",
                          file.dtype(stored), file.shape(stored));
    }
    folder.tensors_[name] = shape;
    if (initial.wide) folder.wide_.insert(name);
    return zeros({1}).expanded(shape);
  }
  Projection projection(const std::string& name, const Shape& shape, Initial initial, const Tensor& bias) override {
    const std::string stored = folder.names_.stored(name);
    if (folder.is_quantized_ && StoredNf4::is_in(folder.shards_, stored)) {
      folder.stored_nf4_.emplace(name, StoredNf4(folder.shards_, stored, shape));
    }
    folder.projections_[name] = shape;
    return WeightSource::projection(name, shape, initial, bias);
  }

  ModelFolder& folder;
};

ModelFolder::ModelFolder(const fs::path& name, Overlay overlay)
    : path_(find_folder(name)), overlay_(std::move(overlay)), shards_(open()) {
  names_.choose_prefix([&](const std::string& stored) { return shards_.contains(stored); });
  if (tie_is_disputed_) config_.tied = !shards_.contains(names_.stored(head_weight));
  fit_overlay();
  const Decoder outline(config_, Survey(*this));
  find_foreign();
  check_unused();
  tokenizer_ = checkpoint_ ? checkpoint_->tokenizer() : load_tokenizer(tokenizer_path());
  tokenizer_ = naming(tokenizer_path().native(), [&] { return fit_tokenizer(tokenizer_, config_.vocabulary); });
}

Shards ModelFolder::open() {
  std::error_code ignored;
  const bool is_file = !fs::is_directory(path_, ignored);
  const bool is_part = path_.extension() == ".json" || path_.filename() == "model.safetensors";
  require<InputError>(!is_file || !is_part || !is_there(path_.parent_path() / "config.json"), path_.native(),
                      ": it is one file of a model; give the folder that holds it");
  if (is_file || is_there(path_ / checkpoint_name)) {
    config_ = checkpoint_.emplace(path_).config();
    names_.skipped = {trainer_prefix};
    max_length_ = config_.context;
    return Shards(checkpoint_->file());
  }
  if (!is_there(path_ / "config.json")) {
    const bool is_adapter = is_there(path_ / "adapter_config.json");
    fail<InputError>(path_.native(), ": the folder holds no ", checkpoint_name, " and no config.json",
                     is_adapter ? "\n  it is an adapter: give it as --adapter, and its base as --model"
                     : is_there(path_ / "model.safetensors") ? ""
                                                             : other_weights(path_));
  }
  const JsonFields fields = JsonFields::read(path_ / "config.json");
  Architecture architecture = read_architecture(fields);
  config_ = std::move(architecture.description);
  names_ = std::move(architecture.names);
  tie_is_disputed_ = architecture.tie_is_disputed;
  naming((path_ / "config.json").native(), [&] { check(config_); });
  constexpr const char* length_key = "max_position_embeddings";
  max_length_ = std::max<Index>(holder_of(fields, length_key).integer(length_key, 0), 0);
  is_quantized_ = declares_nf4(fields);
  stop_tokens_ = read_stop_tokens(path_, fields, config_.vocabulary);
  return Shards(path_);
}

void ModelFolder::fit_overlay() {
  if (checkpoint_) {  // which holds its own tokenizer and sizes
    require<InputError>(overlay_.names.empty() && !overlay_.unties, path_.native(),
                        ": an adapter that replaces whole weights needs a Hugging Face folder as its base");
    overlay_ = {};
  }
  std::erase_if(overlay_.names, [&](const auto& entry) {
    return names_foreign(entry.first, names_) || names_unused(entry.first, names_);
  });
  was_untied_ = config_.tied && overlay_.unties;
  config_.tied = config_.tied && !overlay_.unties;
  if (config_.tied && overlay_.names.contains(embedding_weight)) overlay_.names.erase(head_weight);  // a second copy
  if (overlay_.names.contains(embedding_weight)) {  // its trainer may have added tokens
    const auto [file, stored] = locate(embedding_weight);
    if (file.shape(stored).rank() == 2) config_.vocabulary = file.shape(stored)[0];
  }
}

std::pair<const Safetensors&, std::string> ModelFolder::locate(std::string_view name) const {
  if (const auto found = overlay_.names.find(name); overlay_.file && found != overlay_.names.end()) {
    return {*overlay_.file, found->second};
  }
  const std::string stored = names_.stored(was_untied_ && name == head_weight ? embedding_weight : name);
  return {shards_.file_of(stored), stored};
}

void ModelFolder::find_foreign() {
  std::vector<std::string> states;
  for (const std::string& stored : shards_.names()) {
    if (!names_.is_foreign(stored) || names_.skips(stored)) continue;
    std::optional<StoredNf4>& nf4 = foreign_[stored];
    if (!is_quantized_ || !StoredNf4::is_in(shards_, stored)) continue;
    const std::vector<std::string>& parts = nf4.emplace(shards_, stored).parts();
    states.insert(states.end(), parts.begin() + 1, parts.end());
  }
  for (const std::string& state : states) foreign_.erase(state);
}

NamedTensors ModelFolder::foreign(DType dtype) const {
  NamedTensors all;
  for (const auto& [stored, nf4] : foreign_) {
    const Safetensors& file = shards_.file_of(stored);
    all[stored] = Tensor::placeholder(nf4 ? nf4->shape() : file.shape(stored), {nf4 ? dtype : file.dtype(stored)});
  }
  return all;
}

Tensor ModelFolder::load_foreign(const std::string& stored, DType dtype) const {
  const std::optional<StoredNf4>& nf4 = foreign_.at(stored);
  return nf4 ? nf4_dequantize(nf4->load(shards_, Device::cpu), dtype) : shards_.load(stored);
}

void ModelFolder::check_unused() const {
  for (const auto& [name, stored] : overlay_.names) {
    require<InputError>(tensors_.contains(name), locate(name).first.path().native(), ": the tensor ", stored,
                        " has no place in this model");
  }
  std::set<std::string> parts;
  for (const auto& [name, stored] : stored_nf4_) parts.insert(stored.parts().begin(), stored.parts().end());
  for (const std::string& stored : shards_.names()) {
    const std::string name = names_.ours(stored);
    const bool is_read = tensors_.contains(name) && !(was_untied_ && name == head_weight);
    if (is_read || parts.contains(stored) || names_.skips(stored) || names_.is_foreign(stored)) continue;
    const std::string& file = shards_.file_of(stored).path().native();
    require<InputError>(name == head_weight, file, ": the tensor ", stored, " has no place in this model");
    const Tensor head = shards_.load(stored);
    const Tensor table = converted(shards_.load(names_.stored(embedding_weight)), head.options());
    require<InputError>(
        head.shape() == table.shape() && std::memcmp(head.address(), table.address(), head.bytes()) == 0, file,
        ": tie_word_embeddings is true, but lm_head.weight differs from the embedding");
  }
}

void ModelFolder::drop_attention_dropout() {
  for (LayerDescription& layer : config_.layers) {
    if (auto* attention = std::get_if<AttentionConfig>(&layer.mixer)) attention->dropout = 0;
  }
}

DType ModelFolder::dtype() const {
  const std::string stored = names_.stored(embedding_weight);
  return shards_.file_of(stored).dtype(stored) == DType::bf16 ? DType::bf16 : DType::fp32;
}

bool ModelFolder::is_nf4(std::string_view name, Quant quant) const {
  if (overlay_.names.contains(name)) return false;
  return is_quantized_ ? stored_nf4_.contains(name) : quant == Quant::nf4 && projections_.contains(name);
}

Nf4Tensor ModelFolder::load_nf4(const std::string& name, Device device) const {
  if (const auto stored = stored_nf4_.find(name); stored != stored_nf4_.end()) {
    return stored->second.load(shards_, device);
  }
  const auto [file, stored] = locate(name);
  // From the stored values, so that every compute dtype gets the same bytes.
  const Tensor weight = load(name, {file.dtype(stored) == DType::bf16 ? DType::bf16 : DType::fp32, device});
  try {
    Nf4Tensor quantized = nf4_quantize(weight);
    synchronize(device);  // a weight that is not finite is reported here
    return quantized;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    const std::string_view what = error.what();  // its second line is the call site
    fail<InputError>(file.path().native(), ": cannot quantise ", stored, ": ", what.substr(0, what.find('\n')));
  }
}

Tensor ModelFolder::load(std::string_view name, TensorOptions options) const {
  const auto [file, stored] = locate(name);
  return file.dtype(stored) == options.dtype ? file.load(stored, options.device) : file.load(stored).copy(options);
}

Decoder ModelFolder::load_decoder(Quant quant, TensorOptions options) const {
  return {config_, StoredWeights(*this, quant, options)};
}

}  // namespace pb::lm
