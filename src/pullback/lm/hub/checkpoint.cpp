#include <pullback/lm/checkpoint.h>
#include <pullback/lm/text/json.h>
#include <pullback/nn/state.h>

#include <nlohmann/json.hpp>

namespace pb::lm {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RopeScaling, factor, low_turns, high_turns, original_context)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Yarn, factor, original_context, beta_fast, beta_slow, mscale, mscale_all_dim)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MlaConfig, query_rank, kv_rank, nope_size, rope_size, value_size, rotary)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(KdaConfig, heads, value_heads, key_size, value_size)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(NsaConfig, block_size, top_k, init_blocks, local_blocks, window)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(TttConfig, chunk_size, muon_steps, inter_multi, base_lr, gate)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(DecoderConfig, vocabulary, width, ffn, heads, kv_heads, head_size, layers, context,
                                   tied, norm_eps, rope_theta)

namespace {

namespace fs = std::filesystem;

// Every release must read the formats of all earlier ones. Format 1, which tests/cases/format-1 holds, differs only in
// having one step count for each group of parameters; `load_state` migrates those.
constexpr const char *version_key = "pullback_checkpoint", *version = "2";

/// These and `rope_scaling` are stored only where they are on.
constexpr std::array switches{
    std::pair{"qkv_bias", &DecoderConfig::qkv_bias}, std::pair{"output_bias", &DecoderConfig::output_bias},
    std::pair{"mlp_bias", &DecoderConfig::mlp_bias}, std::pair{"qk_norm", &DecoderConfig::qk_norm}};

std::string encode(const DecoderConfig& config) {
  nlohmann::json stored = config;
  for (const auto& [key, member] : switches) {
    if (config.*member) stored[key] = true;
  }
  if (config.rope_scaling) stored["rope_scaling"] = *config.rope_scaling;
  // A mixer's settings go under its name, defaults included, so that a file means the same if those change.
  if (config.has_layer("mla")) {
    const MlaConfig mla = mla_config(config);
    stored["mla"] = mla;
    if (mla.yarn) stored["mla"]["yarn"] = *mla.yarn;
  }
  if (config.has_layer("kda")) {
    const KdaConfig kda = kda_config(config);
    stored["kda"] = kda;
    if (kda.lower_bound) stored["kda"]["lower_bound"] = *kda.lower_bound;
  }
  if (config.has_layer("nsa")) stored["nsa"] = nsa_config(config);
  if (config.has_layer("ttt")) stored["ttt"] = ttt_config(config);
  return stored.dump();
}

DecoderConfig decode(const nlohmann::json& stored) {
  auto config = stored.get<DecoderConfig>();
  for (const auto& [key, member] : switches) config.*member = stored.value(key, false);
  if (stored.contains("rope_scaling")) config.rope_scaling = stored["rope_scaling"].get<RopeScaling>();
  if (config.has_layer("mla")) {
    const nlohmann::json& mla = stored.at("mla");
    config.mla = mla.get<MlaConfig>();
    if (mla.contains("yarn")) config.mla->yarn = mla["yarn"].get<Yarn>();
  }
  if (config.has_layer("kda")) {
    const nlohmann::json& kda = stored.at("kda");
    config.kda = kda.get<KdaConfig>();
    if (kda.contains("lower_bound")) config.kda->lower_bound = kda["lower_bound"].get<double>();
  }
  if (config.has_layer("nsa")) config.nsa = stored.at("nsa").get<NsaConfig>();
  if (config.has_layer("ttt")) config.ttt = stored.at("ttt").get<TttConfig>();
  check(config);
  return config;
}

fs::path find_file(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return path;
  require<InputError>(fs::exists(path / checkpoint_name, ignored), path.string(), ": the folder holds no ",
                      checkpoint_name);
  return path / checkpoint_name;
}

}  // namespace

NamedTensors checkpoint_tensors(const Decoder& decoder, const NamedTensors& trainer_state) {
  NamedTensors all = decoder.parameters();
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
                    {"config", encode(model.decoder.config())},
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

DecoderConfig Checkpoint::config() const {
  const std::string& stored = metadata("config");
  try {
    check_json_object(stored);
    return decode(nlohmann::json::parse(stored));
  } catch (const std::exception& error) {
    fail<InputError>(path().string(), ": the config in its metadata is damaged: ", error.what());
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
