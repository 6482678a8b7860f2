#include <pullback/lm/hub/adapter_config.h>
#include <pullback/lm/hub/adapter_names.h>
#include <pullback/lm/text/strings.h>

#include <cmath>
#include <set>

namespace pb::lm {
namespace {

constexpr const char* tokens_key = "trainable_token_indices";

void refuse_variants(const JsonFields& fields) {
  fields.expect(fields.string("peft_type", "") == "LORA", "peft_type", "only LORA is supported");
  fields.expect(fields.string("task_type", "CAUSAL_LM") == "CAUSAL_LM", "task_type", "only CAUSAL_LM is supported");
  fields.expect(fields.string("bias", "none") == "none", "bias", "only \"none\" is supported");
  for (const char* key : {"use_dora", "use_qalora", "lora_bias", "rank_pattern", "alpha_pattern", "layer_replication",
                          "target_parameters", "alora_invocation_tokens", "arrow_config", "kasa_config",
                          "monteclora_config", "velora_config", "use_bdlora"}) {
    fields.expect(!fields.is_set(key), key, "only plain LoRA is supported");
  }
  if (!fields.has_string("init_lora_weights")) return;
  const std::set<std::string> leave_the_base{"gaussian", "eva", "orthogonal", "mica", "nora"};
  fields.expect(leave_the_base.contains(jinja::ascii_lower(fields.string("init_lora_weights"))), "init_lora_weights",
                "that may change the base's weights; have PEFT convert the adapter to plain LoRA");
}

/// A list is the embedding's. An object has one for each table that it names.
void read_trainable_tokens(const JsonFields& fields, LoraConfig& config) {
  if (!fields.has_object(tokens_key)) {
    config.embedding_tokens = fields.integers(tokens_key);
    return;
  }
  const JsonFields tables = fields.object(tokens_key);
  for (const std::string& name : tables.keys()) {
    const bool is_head = names_module(head_module, as_text_model(name));
    tables.expect(is_head || names_module(embedding_module, as_text_model(name)), name,
                  "only embed_tokens and lm_head have tokens");
    (is_head ? config.head_tokens : config.embedding_tokens) = tables.integers(name);
  }
}

std::vector<std::string> read_modules(const JsonFields& fields, const char* key) {
  std::vector<std::string> modules = fields.strings(key);
  for (std::string& module : modules) module = as_text_model(module);
  return modules;
}

void set_modules(JsonFields& fields, const char* key, std::vector<std::string> modules, std::string_view prefix) {
  for (std::string& module : modules) module = under_prefix(module, prefix);
  fields.set(key, modules);
}

}  // namespace

bool names_module(std::string_view module, std::string_view target) {
  return module == target || module.ends_with(text('.', target));
}

LoraConfig read_adapter_config(const JsonFields& fields) {
  refuse_variants(fields);
  LoraConfig config{fields.integer("r"), fields.number("lora_alpha"), fields.number("lora_dropout", 0),
                    fields.flag("use_rslora"), read_modules(fields, "target_modules")};
  fields.expect(config.rank > 0 && config.rank <= 1 << 24, "r", "it must be from 1 to 2^24");
  fields.expect(config.dropout >= 0 && config.dropout <= 1, "lora_dropout", "it must be from 0 to 1");
  read_trainable_tokens(fields, config);
  config.saved_modules = read_modules(fields, "modules_to_save");
  config.keeps_tie = fields.flag("ensure_weight_tying");
  return config;
}

void take_stored_targets(LoraConfig& config, const JsonFields& fields, const Safetensors& file) {
  if (!fields.has_string("target_modules") && !config.targets.empty() && !fields.is_set("layers_to_transform") &&
      !fields.is_set("exclude_modules")) {
    return;
  }
  // The lists must agree with the tensors. Patterns are taken on trust.
  const auto listed = [&](const char* key) {
    return fields.has_string(key) ? std::vector<std::string>() : read_modules(fields, key);
  };
  const LoraConfig targeted{.targets = listed("target_modules")}, excluded{.targets = listed("exclude_modules")};
  const std::vector<Index> layers = fields.integers("layers_to_transform");
  config.targets.clear();
  for (const std::string& tensor : file.names()) {
    if (!tensor.starts_with(peft_prefix)) continue;
    std::string name = as_text_model(tensor.substr(peft_prefix.size()));
    if (!name.ends_with(lora_a_suffix)) continue;
    name.resize(name.size() - lora_a_suffix.size());
    const std::string reason = "the adapter has matrices for " + name;
    const auto holds = [&](Index layer) { return name.starts_with(text("model.layers.", layer, '.')); };
    const bool escapes_layers = std::ranges::count(targeted.targets, name) > 0 || !name.starts_with("model.layers.");
    fields.expect(targeted.targets.empty() || targeted.adapts(name), "target_modules", reason);
    fields.expect(!excluded.adapts(name), "exclude_modules", reason);
    fields.expect(layers.empty() || escapes_layers || std::ranges::any_of(layers, holds), "layers_to_transform",
                  reason);
    config.targets.push_back(std::move(name));
  }
}

std::string adapter_config_json(const LoraConfig& config, const AdapterBase& base) {
  JsonFields fields;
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
  set_modules(fields, "target_modules", config.targets, base.prefix);
  // The rest only where they are used, since older versions of PEFT do not know them.
  if (base.prefix != AdapterBase().prefix) {  // a vision tower has projections of the same names
    fields.set("exclude_modules", std::string(R"((?!(.*\.)?language_model\.).*)"));
  }
  if (!config.head_tokens.empty()) {
    JsonFields tables;
    if (!config.embedding_tokens.empty()) tables.set("embed_tokens", config.embedding_tokens);
    tables.set(head_module, config.head_tokens);
    fields.set_object(tokens_key, tables);
  } else if (!config.embedding_tokens.empty()) {
    fields.set(tokens_key, config.embedding_tokens);
  }
  if (!config.saved_modules.empty()) set_modules(fields, "modules_to_save", config.saved_modules, base.prefix);
  if (config.keeps_tie) fields.set("ensure_weight_tying", true);
  return fields.dump();
}

}  // namespace pb::lm
