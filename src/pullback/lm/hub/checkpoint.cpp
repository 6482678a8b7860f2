#include <pullback/lm/checkpoint.h>
#include <pullback/lm/model/description_json.h>
#include <pullback/nn/state.h>

namespace pb::lm {

namespace {

namespace fs = std::filesystem;

// Every release must read the formats of all earlier ones. Format 1, which tests/cases/format-1 holds, has a
// `DecoderConfig` for a description, and one step count for each group of parameters, which `load_state` migrates.
constexpr const char *version_key = "pullback_checkpoint", *version = "2";

fs::path find_file(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return path;
  require<InputError>(fs::exists(path / checkpoint_name, ignored), path.string(), ": the folder holds no ",
                      checkpoint_name);
  return path / checkpoint_name;
}

}  // namespace

NamedTensors checkpoint_tensors(const Decoder& decoder, const NamedTensors& trainer_state) {
  NamedTensors all = decoder.state();
  if (!trainer_state.empty()) std::erase_if(all, [](const auto& entry) { return !entry.second.wants_grad(); });
  for (const auto& [name, tensor] : trainer_state) all[trainer_prefix + name] = tensor;
  return all;
}

void save_checkpoint(const fs::path& file, const Model& model, const NamedTensors& trainer_state) {
  write_checkpoint(file, model, checkpoint_tensors(model.decoder, trainer_state));
}

void write_checkpoint(const fs::path& file, const Model& model, const NamedTensors& tensors) {
  save_safetensors(file, tensors,
                   {{version_key, version},
                    {"config", to_json(model.decoder.config()).dump()},
                    {"tokenizer", model.tokenizer->definition()}});
}

Checkpoint::Checkpoint(const fs::path& path) : file_(find_file(path)) {
  require<InputError>(metadata(version_key) == version || metadata(version_key) == "1", file_.path().string(),
                      ": the checkpoint has format ", metadata(version_key),
                      ", and this version of pullback reads formats 1 to ", version);
}

const std::string& Checkpoint::metadata(const char* key) const {
  const auto found = file_.metadata().find(key);
  require<InputError>(found != file_.metadata().end(), path().string(),
                      ": not a pullback checkpoint: its metadata has no \"", key, '"');
  return found->second;
}

Description Checkpoint::config() const {
  const std::string& stored = metadata("config");
  try {
    return description_from({stored, "config"});
  } catch (const std::exception& error) {
    fail<InputError>(path().string(), ": cannot read the config in its metadata: ", error.what());
  }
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

Tensor Checkpoint::trainer_tensor(std::string_view name) const { return file_.load(text(trainer_prefix, name)); }

void Checkpoint::restore(const Decoder& decoder, const NamedTensors& trainer_state) const {
  load_state(checkpoint_tensors(decoder, trainer_state), file_);
}

}  // namespace pb::lm
