#include <pullback/core/generator.h>
#include <pullback/lm/adapter.h>
#include <pullback/lm/folders.h>
#include <pullback/lm/jinja/strings.h>
#include <pullback/lm/other_weights.h>
#include <pullback/lm/tokenizer_config.h>

#include <cmath>
#include <set>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

constexpr const char *config_name = "adapter_config.json", *weights_name = "adapter_model.safetensors",
                     *record_name = "pullback-adapter.json";
constexpr Index record_format = 1;
constexpr std::string_view peft_prefix = "base_model.model.", a_suffix = ".lora_A.weight", b_suffix = ".lora_B.weight";

bool matches(std::string_view projection, std::string_view target) {
  return projection == target || projection.ends_with(text('.', target));
}

bool has_target(const ModelFolder& model, const std::string& target) {
  return std::ranges::any_of(model.projections(), [&](auto& p) { return matches(p.first, target + ".weight"); });
}

void refuse_variants(const JsonFields& fields) {
  fields.expect(fields.string("peft_type", "") == "LORA", "peft_type", "only LORA is supported");
  fields.expect(fields.string("task_type", "CAUSAL_LM") == "CAUSAL_LM", "task_type", "only CAUSAL_LM is supported");
  fields.expect(fields.string("bias", "none") == "none", "bias", "only \"none\" is supported");
  for (const char* key :
       {"use_dora", "use_qalora", "lora_bias", "modules_to_save", "rank_pattern", "alpha_pattern", "layer_replication",
        "trainable_token_indices", "target_parameters", "alora_invocation_tokens", "arrow_config", "kasa_config",
        "monteclora_config", "velora_config", "use_bdlora"}) {
    fields.expect(!fields.is_set(key), key, "only plain LoRA is supported");
  }
  if (!fields.has_string("init_lora_weights")) return;
  const std::set<std::string> leave_the_base{"gaussian", "eva", "orthogonal", "mica", "nora"};
  fields.expect(leave_the_base.contains(jinja::ascii_lower(fields.string("init_lora_weights"))), "init_lora_weights",
                "that may change the base's weights; have PEFT convert the adapter to plain LoRA");
}

LoraConfig read_config(const JsonFields& fields) {
  LoraConfig config{fields.integer("r"), fields.number("lora_alpha"), fields.number("lora_dropout", 0),
                    fields.flag("use_rslora"), fields.strings("target_modules")};
  fields.expect(config.rank > 0 && config.rank <= 1 << 24, "r", "it must be from 1 to 2^24");
  fields.expect(config.dropout >= 0 && config.dropout <= 1, "lora_dropout", "it must be from 0 to 1");
  return config;
}

AdapterBase read_base(const JsonFields& fields, const fs::path& record_file) {
  AdapterBase base{fields.string("base_model_name_or_path", "")};
  if (!is_there(record_file)) return base;
  const JsonFields record = JsonFields::read(record_file);
  record.expect(record.integer("format") == record_format, "format",
                text("this version of pullback reads format ", record_format));
  base.quant = parse_enum<Quant>(record.string("quant"), record_file.string() + ": quant");
  if (record.has("chat_template")) base.chat_template = record.string("chat_template");
  return base;
}

/// The projections that `file` has matrices for. The lists in `fields` must agree; its patterns are taken on trust.
std::vector<std::string> stored_targets(const Safetensors& file, const JsonFields& fields) {
  const auto listed = [&](const char* key) {
    return fields.has_string(key) ? std::vector<std::string>() : fields.strings(key);
  };
  const LoraConfig targeted{.targets = listed("target_modules")}, excluded{.targets = listed("exclude_modules")};
  const std::vector<Index> layers = fields.integers("layers_to_transform");
  std::vector<std::string> all;
  for (const std::string& tensor : file.names()) {
    if (!tensor.starts_with(peft_prefix)) continue;
    std::string name = tensor.substr(peft_prefix.size());
    if (!name.ends_with(a_suffix)) continue;
    name.resize(name.size() - a_suffix.size());
    const std::string reason = "the adapter has matrices for " + name;
    const auto holds = [&](Index layer) { return name.starts_with(text("model.layers.", layer, '.')); };
    const bool is_named_in_full = std::ranges::count(targeted.targets, name) > 0;
    fields.expect(targeted.targets.empty() || targeted.adapts(name), "target_modules", reason);
    fields.expect(!excluded.adapts(name), "exclude_modules", reason);
    fields.expect(layers.empty() || is_named_in_full || std::ranges::any_of(layers, holds), "layers_to_transform",
                  reason);
    all.push_back(std::move(name));
  }
  return all;
}

void check_targets(const LoraConfig& config, const std::vector<std::string>& projections) {
  require<InputError>(!config.targets.empty(), "LoRA: there are no targets");
  std::set<std::string> known;
  for (const std::string& name : projections) known.insert(name.substr(name.rfind('.') + 1));
  for (const std::string& target : config.targets) {
    require<InputError>(std::ranges::any_of(projections, [&](const auto& name) { return matches(name, target); }),
                        "LoRA: there is no projection \"", target, "\"; the projections are ", comma_separated(known));
  }
}

}  // namespace

std::vector<std::string> default_targets(const ModelFolder& model) {
  std::vector<std::string> targets = LoraConfig().targets;
  targets.insert(targets.end(), {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"});
  targets.insert(targets.end(), {"k_cmp", "v_cmp", "k_slc", "v_slc", "k_win", "v_win", "out_proj"});
  targets.insert(targets.end(), {"qkv", "out"});
  std::erase_if(targets, [&](const std::string& target) { return !has_target(model, target); });
  return targets;
}

void check_targets(const LoraConfig& config, const ModelFolder& model) {
  std::vector<std::string> names;
  for (const auto& [weight, shape] : model.projections()) names.push_back(weight.substr(0, weight.rfind('.')));
  check_targets(config, names);
}

double LoraConfig::scale() const {
  return alpha / (rank_stabilized ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank));
}

bool LoraConfig::adapts(std::string_view projection) const {
  return std::ranges::any_of(targets, [&](const std::string& target) { return matches(projection, target); });
}

void add_lora(const Decoder& decoder, const LoraConfig& config) {
  require<InputError>(config.rank > 0, "LoRA: the rank must be at least 1, got ", config.rank);
  require<InputError>(std::isfinite(config.alpha), "LoRA: alpha must be finite, got ", config.alpha);
  require<InputError>(config.dropout >= 0 && config.dropout <= 1, "LoRA: dropout must be from 0 to 1, got ",
                      config.dropout);
  std::vector<std::string> names;
  for (const auto& [name, projection] : decoder.projections()) {
    require(!projection->lora().a.defined(), "LoRA: the model has an adapter already");
    names.push_back(name);
  }
  check_targets(config, names);
  decoder.set_frozen();
  for (const auto& [name, projection] : decoder.projections()) {
    if (config.adapts(name)) projection->add_lora(config.rank, config.scale(), config.dropout);
  }
}

void save_adapter(const fs::path& folder, const NamedTensors& tensors, const LoraConfig& config,
                  const AdapterBase& base) {
  NamedTensors matrices;
  for (const auto& [name, tensor] : tensors) {
    if (!name.ends_with(a_suffix) && !name.ends_with(b_suffix)) continue;
    matrices[text(peft_prefix, name)] = tensor.detached().copy({DType::fp32, Device::cpu});
  }
  require(!matrices.empty(), "save_adapter: there are no LoRA matrices among the tensors");

  JsonFields fields, record;
  fields.set("peft_type", std::string("LORA"));
  fields.set("task_type", std::string("CAUSAL_LM"));
  fields.set("base_model_name_or_path", base.model);
  fields.set("r", config.rank);
  // Some readers insist on an integer.
  const bool whole = std::abs(config.alpha) < 1e15 && config.alpha == std::trunc(config.alpha);
  fields.set("lora_alpha", whole ? JsonFields::Value(static_cast<Index>(config.alpha)) : config.alpha);
  fields.set("lora_dropout", config.dropout);
  fields.set("use_rslora", config.rank_stabilized);
  fields.set("bias", std::string("none"));
  fields.set("target_modules", config.targets);
  record.set("format", record_format);
  record.set("quant", to_string(base.quant));
  if (base.chat_template) record.set("chat_template", *base.chat_template);

  make_folder(folder);
  save_safetensors(folder / weights_name, matrices, {{"format", "pt"}});
  write_file(folder / record_name, record.dump());
  write_file(folder / config_name, fields.dump());  // last, since it makes the folder an adapter
}

Adapter::Adapter(const fs::path& name) : path_(find_folder(name)), file_(open(path_)) {}

std::optional<std::string> Adapter::chat_template() const {
  if (has_record_) return base_.chat_template;
  const std::optional<StoredTemplate> stored = StoredTemplate::read(path_);
  return stored ? std::optional(stored->source) : std::nullopt;
}

Safetensors Adapter::open(const fs::path& folder) {
  std::error_code ignored;
  require<InputError>(!fs::is_regular_file(folder, ignored), folder.native(), ": expected the folder that holds ",
                      config_name, " and ", weights_name, ", got a file");
  const JsonFields fields = JsonFields::read(folder / config_name);
  refuse_variants(fields);
  config_ = read_config(fields);
  base_ = read_base(fields, folder / record_name);
  has_record_ = is_there(folder / record_name);
  if (!is_there(folder / weights_name)) {
    fail<InputError>(folder.native(), ": the folder holds no ", weights_name, other_weights(folder));
  }
  Safetensors file(folder / weights_name);
  // Where PEFT chose the targets by a pattern or by layer, the tensors say which they were.
  if (fields.has_string("target_modules") || config_.targets.empty() || fields.is_set("layers_to_transform") ||
      fields.is_set("exclude_modules")) {
    config_.targets = stored_targets(file, fields);
  }
  return file;
}

void Adapter::fit_to(const ModelFolder& model) {
  NamedTensors wanted, stored;
  for (const auto& [weight, shape] : model.projections()) {
    const std::string name = weight.substr(0, weight.rfind('.'));
    if (!config_.adapts(name)) continue;
    wanted[text(peft_prefix, name, a_suffix)] = Tensor::placeholder({config_.rank, shape[1]}, {});
    wanted[text(peft_prefix, name, b_suffix)] = Tensor::placeholder({shape[0], config_.rank}, {});
  }
  for (const std::string& name : file_.names()) {
    stored[name] = Tensor::placeholder(file_.shape(name), {file_.dtype(name)});
  }
  try {
    pb::detail::match_state(wanted, stored, {}, file_.path().native());
  } catch (InputError& error) {
    if (!base_.model.empty()) error.wrap("", "\n  the adapter was made for " + base_.model);
    throw;
  }
  std::erase_if(config_.targets, [&](const std::string& target) { return !has_target(model, target); });
  require<InputError>(!wanted.empty(), file_.path().native(), ": the adapter has no matrices");
}

Lora Adapter::load(std::string_view projection) const {
  if (!config_.adapts(projection)) return {};
  const auto matrix = [&](std::string_view suffix) {
    return file_.load(text(peft_prefix, projection, suffix)).copy({});
  };
  return {matrix(a_suffix), matrix(b_suffix), config_.scale(), config_.dropout};
}

void Adapter::apply(const Decoder& decoder) const {
  const Scoped unused_draws(generator(), Generator{});
  add_lora(decoder, config_);
  for (const auto& [name, projection] : decoder.projections()) {
    const Lora stored = load(name);
    if (!stored.a.defined()) continue;
    assign(projection->lora().a, stored.a);
    assign(projection->lora().b, stored.b);
  }
}

}  // namespace pb::lm
