#include <pullback/core/generator.h>
#include <pullback/lm/checkpoint.h>
#include <pullback/nn/state.h>

#include <nlohmann/json.hpp>

namespace pb::lm {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DecoderConfig, vocabulary, width, ffn, heads, kv_heads, head_size, layers, context,
                                   tied, norm_eps, rope_theta)

namespace {

namespace fs = std::filesystem;

constexpr const char *version_key = "pullback_checkpoint", *version = "1", *trainer_prefix = "trainer.";

NamedTensors all_tensors(const Decoder& decoder, const NamedTensors& trainer_state) {
  NamedTensors all = decoder.parameters();
  for (const auto& [name, tensor] : trainer_state) all[trainer_prefix + name] = tensor;
  return all;
}

fs::path find_file(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return path;
  require<InputError>(fs::exists(path / checkpoint_name, ignored), path.string(), ": the folder holds no ",
                      checkpoint_name);
  return path / checkpoint_name;
}

}  // namespace

void save_checkpoint(const fs::path& file, const Model& model, const NamedTensors& trainer_state) {
  save_safetensors(file, all_tensors(model.decoder, trainer_state),
                   {{version_key, version},
                    {"config", nlohmann::json(model.decoder.config()).dump()},
                    {"tokenizer", model.tokenizer->definition()}});
}

Checkpoint::Checkpoint(const fs::path& path) : file_(find_file(path)) {
  require<InputError>(metadata(version_key) == version, file_.path().string(), ": the checkpoint has format ",
                      metadata(version_key), ", and this version of pullback reads format ", version);
}

const std::string& Checkpoint::metadata(const char* key) const {
  const auto found = file_.metadata().find(key);
  require<InputError>(found != file_.metadata().end(), path().string(),
                      ": not a pullback checkpoint: its metadata has no \"", key, '"');
  return found->second;
}

std::shared_ptr<const Tokenizer> Checkpoint::tokenizer() const {
  const std::string& definition = metadata("tokenizer");
  try {
    return parse_tokenizer(definition);
  } catch (InputError& error) {
    error.wrap(path().string() + ": ");
    throw;
  }
}

Model Checkpoint::load_model(TensorOptions options) const {
  const std::string& config = metadata("config");
  const std::shared_ptr<const Tokenizer> stored = tokenizer();
  Model model = [&]() -> Model {
    try {
      const Scoped unused_draws(generator(), Generator{});
      Model made{{nlohmann::json::parse(config).get<DecoderConfig>(), options}, stored};
      require<InputError>(made.tokenizer->size() <= made.decoder.config().vocabulary, "the tokenizer has ",
                          made.tokenizer->size(), " tokens, but the model only ", made.decoder.config().vocabulary);
      return made;
    } catch (const nlohmann::json::exception& error) {
      fail<InputError>(path().string(), ": the config in its metadata is damaged: ", error.what());
    } catch (InputError& error) {
      error.wrap(path().string() + ": ");
      throw;
    }
  }();
  load_state(model.decoder.parameters(), file_,
             {.ignored = [](std::string_view name) { return name.starts_with(trainer_prefix); }});
  return model;
}

Tensor Checkpoint::trainer_tensor(std::string_view name) const { return file_.load(text(trainer_prefix, name)); }

void Checkpoint::restore(const Decoder& decoder, const NamedTensors& trainer_state) const {
  load_state(all_tensors(decoder, trainer_state), file_);
}

}  // namespace pb::lm
