#include <pullback/core/generator.h>
#include <pullback/lm/hub/adapter_config.h>
#include <pullback/lm/hub/adapter_names.h>
#include <pullback/lm/hub/cache.h>
#include <pullback/lm/hub/other_weights.h>
#include <pullback/lm/hub/small_files.h>
#include <pullback/lm/text/folders.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/strings.h>

#include <cmath>
#include <set>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

constexpr const char *config_name = "adapter_config.json", *weights_name = "adapter_model.safetensors",
                     *record_name = "pullback-adapter.json";
constexpr Index record_format = 1;
/// Where PEFT keeps the table of a module with trainable tokens.
constexpr std::string_view wrapped_table = ".token_adapter.base_layer";
/// Where transformers' multimodal classes keep the text model.
constexpr std::string_view nested_prefix = "model.language_model.";

std::string module_of(const std::string& weight) { return weight.substr(0, weight.rfind('.')); }
bool is_table(std::string_view name) { return name == embedding_weight || name == head_weight; }
std::string stored_rows(std::string_view table) { return text(peft_prefix, table, '.', TokenTable::rows_name); }

const std::vector<Index>& tokens_of(const LoraConfig& config, std::string_view table) {
  return table == head_module ? config.head_tokens : config.embedding_tokens;
}

bool has_target(const ModelFolder& model, const std::string& target) {
  return std::ranges::any_of(model.projections(), [&](auto& p) { return names_module(module_of(p.first), target); });
}

std::set<std::string> kinds_of(const std::vector<std::string>& projections) {
  std::set<std::string> kinds;
  for (const std::string& name : projections) kinds.insert(name.substr(name.rfind('.') + 1));
  return kinds;
}

std::vector<std::string> projection_names(const ModelFolder& model) {
  std::vector<std::string> names;
  for (const auto& [weight, shape] : model.projections()) names.push_back(module_of(weight));
  return names;
}

void check_tokens(const LoraConfig& config, const Description& model) {
  require<InputError>(!model.tied || config.head_tokens.empty(), "LoRA: a tied head has no tokens of its own");
  for (const char* table : {embedding_module, head_module}) {
    std::set<Index> seen;
    for (const Index token : tokens_of(config, table)) {
      require<InputError>(token >= 0 && token < model.vocabulary, "LoRA: the trainable token ", token,
                          " is outside the model's 0 to ", model.vocabulary - 1);
      require<InputError>(seen.insert(token).second, "LoRA: the trainable token ", token, " is listed twice");
      require<InputError>(!config.saves(table), "LoRA: ", table, " trains whole, so it takes no trainable tokens");
    }
  }
}

void check_targets(const LoraConfig& config, const std::vector<std::string>& projections) {
  require<InputError>(!config.targets.empty(), "LoRA: there are no targets");
  for (const std::string& target : config.targets) {
    require<InputError>(std::ranges::any_of(projections, [&](const auto& name) { return names_module(name, target); }),
                        "LoRA: there is no projection \"", target, "\"; the projections are ",
                        comma_separated(kinds_of(projections)));
  }
}

/// As Unsloth and others name the NF4 copies of a model.
bool names_nf4(const std::string& base) {
  const fs::path folder = (fs::path(hub_name_or_path(base)) / "").parent_path();
  std::string name = jinja::ascii_lower(folder.filename().native());
  std::erase_if(name, [](char c) { return c == '-' || c == '_'; });
  return name.find("bnb4bit") != std::string::npos || name.find("bnbnf4") != std::string::npos;
}

/// The decoder's name for a tensor of PEFT's, which may give the wrapper that it lay in.
std::string unwrapped(const std::string& stored) {
  if (!stored.starts_with(peft_prefix)) return "";
  std::string name = as_text_model(stored.substr(peft_prefix.size()));
  for (const std::string_view wrapper : {wrapped_table, std::string_view(".modules_to_save")}) {
    if (const std::size_t at = name.find(wrapper); at != std::string::npos) name.erase(at, wrapper.size());
  }
  return name;
}

/// The base's own copy of a saved module, which PEFT may store and never runs.
bool is_idle(std::string_view stored) { return stored.find(".original_module.") != std::string::npos; }

Overlay overlay_of(const Safetensors& file, const LoraConfig& config, const fs::path& folder) {
  Overlay overlay{.file = file};
  for (const std::string& stored : file.names()) {
    const std::string name = unwrapped(stored);
    if (!is_idle(stored) && (is_table(name) || config.saves(name))) overlay.names[name] = stored;
  }
  const bool saves_table = config.saves(embedding_module) || config.saves(head_module);
  const bool tokens_differ = !config.head_tokens.empty() && config.head_tokens != config.embedding_tokens;
  overlay.unties = (saves_table && !config.keeps_tie) || tokens_differ;
  if (is_there(folder / "tokenizer.json")) overlay.tokenizer = folder;
  return overlay;
}

NamedTensors stored_tensors(const NamedTensors& tensors, const LoraConfig& config, std::string_view prefix) {
  const auto stored = [&](std::string_view name) { return text(peft_prefix, under_prefix(name, prefix)); };
  NamedTensors all;
  bool has_matrices = false;
  std::string left_out;
  for (const auto& [name, tensor] : tensors) {
    const bool is_matrix = name.ends_with(lora_a_suffix) || name.ends_with(lora_b_suffix);
    has_matrices = has_matrices || is_matrix;
    if (is_matrix || name.ends_with(TokenTable::rows_name) || config.saves(name)) {
      all[stored(name)] = tensor.detached().copy({DType::fp32, Device::cpu});
    } else if (config.stores_tables && is_table(name)) {
      const std::string table = module_of(name);
      all[text(stored(table), tokens_of(config, table).empty() ? "" : wrapped_table, ".weight")] = tensor.detached();
    } else if (tensor.wants_grad()) {
      left_out = name;
    }
  }
  require(has_matrices, "save_adapter: there are no LoRA matrices among the tensors");
  require(left_out.empty(), "save_adapter: ", left_out,
          " trains, but would not be saved; freeze it, or list its module in saved_modules");
  if (config.keeps_tie && config.saves(embedding_module)) {  // PEFT wants it under both names
    all[stored(head_weight)] = all.at(stored(embedding_weight));
  }
  return all;
}

}  // namespace

std::vector<std::string> all_targets(const ModelFolder& model) {
  const std::set<std::string> kinds = kinds_of(projection_names(model));
  return {kinds.begin(), kinds.end()};
}

std::vector<std::string> default_targets(const ModelFolder& model) {
  std::vector<std::string> targets = LoraConfig().targets;
  targets.insert(targets.end(), {"q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"});
  targets.insert(targets.end(), {"k_cmp", "v_cmp", "k_slc", "v_slc", "k_win", "v_win", "out_proj"});
  targets.insert(targets.end(), {"qkv", "out", "qkv_proj", "gate_up_proj", "in_proj_qkv", "in_proj_z"});
  std::erase_if(targets, [&](const std::string& target) { return !has_target(model, target); });
  return targets;
}

void check_targets(const LoraConfig& config, const ModelFolder& model) {
  check_targets(config, projection_names(model));
  check_tokens(config, model.config());
}

double LoraConfig::scale() const {
  return alpha / (rank_stabilized ? std::sqrt(static_cast<double>(rank)) : static_cast<double>(rank));
}

bool LoraConfig::adapts(std::string_view projection) const {
  const auto names = [&](const std::string& target) { return names_module(projection, target); };
  return std::ranges::any_of(targets, names) && !saves(projection);
}

bool LoraConfig::saves(std::string_view name) const {
  const std::string dotted = text('.', name, '.');
  return std::ranges::any_of(saved_modules,
                             [&](auto& module) { return dotted.find(text('.', module, '.')) != std::string::npos; });
}

void add_lora(const Decoder& decoder, const LoraConfig& config) {
  require<InputError>(config.rank > 0, "LoRA: the rank must be at least 1, got ", config.rank);
  require<InputError>(std::isfinite(config.alpha), "LoRA: alpha must be finite, got ", config.alpha);
  require<InputError>(config.dropout >= 0 && config.dropout <= 1, "LoRA: dropout must be from 0 to 1, got ",
                      config.dropout);
  std::vector<std::string> names;
  for (const auto& [name, projection] : decoder.projections()) {
    require(!projection->lora().a.defined(), "LoRA: the model has an adapter already");
    require<InputError>(!projection->is_quantized() || !config.saves(name), "LoRA: ", name,
                        " is quantised, so it cannot train whole");
    names.push_back(name);
  }
  check_targets(config, names);
  check_tokens(config, decoder.config());
  const bool saves_table = config.saves(embedding_module) || config.saves(head_module);
  require<InputError>(!decoder.config().tied || !saves_table || (config.keeps_tie && config.saves(embedding_module)),
                      "LoRA: to train a tied table whole, save embed_tokens and set keeps_tie");

  for (const auto& [name, parameter] : decoder.parameters()) parameter.set_wants_grad(config.saves(name));
  for (const auto& [name, projection] : decoder.projections()) {
    if (config.adapts(name)) projection->add_lora(config.rank, config.scale(), config.dropout);
  }
  if (!config.embedding_tokens.empty()) decoder.embedding().train_rows(config.embedding_tokens);
  if (!config.head_tokens.empty()) decoder.head().train_rows(config.head_tokens);
}

void save_adapter(const fs::path& folder, const NamedTensors& tensors, const LoraConfig& config,
                  const AdapterBase& base) {
  const NamedTensors stored = stored_tensors(tensors, config, base.prefix);
  JsonFields record;
  record.set("format", record_format);
  record.set("quant", to_string(base.quant));

  make_folder(folder);
  save_safetensors(folder / weights_name, stored, {{"format", "pt"}});
  if (base.chat_template) write_file(folder / template_name, *base.chat_template);
  write_file(folder / record_name, record.dump());
  write_file(folder / config_name, adapter_config_json(config, base));  // last: it makes the folder an adapter
}

Adapter::Adapter(const fs::path& name)
    : path_(find_folder(name)), file_(open(path_)), overlay_(overlay_of(file_, config_, path_)) {}

Safetensors Adapter::open(const fs::path& folder) {
  std::error_code ignored;
  require<InputError>(!fs::is_regular_file(folder, ignored), folder.native(), ": expected the folder that holds ",
                      config_name, " and ", weights_name, ", got a file");
  const JsonFields fields = JsonFields::read(folder / config_name);
  config_ = read_adapter_config(fields);
  read_base(fields);
  if (!is_there(folder / weights_name)) {
    fail<InputError>(folder.native(), ": the folder holds no ", weights_name, other_weights(folder));
  }
  Safetensors file(folder / weights_name);
  for (const std::string& stored : file.names()) {
    const auto [first, is_new] = stored_names_.emplace(as_text_model(stored), stored);
    require<InputError>(is_new, file.path().native(), ": ", first->second, " and ", stored, " name the same tensor");
  }
  take_stored_targets(config_, fields, file);
  return file;
}

void Adapter::read_base(const JsonFields& fields) {
  base_.model = fields.string("base_model_name_or_path", "");
  const fs::path file = path_ / record_name;
  if (!is_there(file)) {
    tells_quant_ = names_nf4(base_.model);
    base_.quant = tells_quant_ ? Quant::nf4 : Quant::none;
    return;
  }
  const JsonFields record = JsonFields::read(file);
  record.expect(record.integer("format") == record_format, "format",
                text("this version of pullback reads format ", record_format));
  base_.quant = parse_enum<Quant>(record.string("quant"), file.string() + ": quant");
  tells_quant_ = true;
  if (record.has("chat_template")) {  // where the first release kept it
    base_.chat_template = record.string("chat_template");
  } else if (is_there(path_ / template_name)) {
    base_.chat_template = read_description(path_ / template_name);
  }
}

void Adapter::fit_to(const ModelFolder& model) {
  const bool tied = model.config().tied;
  if (tied) config_.head_tokens.clear();  // they are the embedding's, or the overlay would have untied it
  config_.keeps_tie = tied && config_.saves(embedding_module);
  naming((path_ / config_name).native(), [&] { check_tokens(config_, model.config()); });

  NamedTensors wanted, stored;
  const auto want = [&](const std::string& name, const Shape& shape) { wanted[name] = Tensor::placeholder(shape, {}); };
  for (const auto& [weight, shape] : model.projections()) {
    const std::string name = module_of(weight);
    if (!config_.adapts(name)) continue;
    want(text(peft_prefix, name, lora_a_suffix), {config_.rank, shape[1]});
    want(text(peft_prefix, name, lora_b_suffix), {shape[0], config_.rank});
  }
  const bool has_matrices = !wanted.empty();
  for (const char* table : {embedding_module, head_module}) {
    const Index count = std::ssize(tokens_of(config_, table));
    if (count > 0) want(stored_rows(table), {count, model.config().width});
  }
  for (const auto& [name, shape] : model.tensors()) {  // the folder has checked those of the overlay
    if (config_.saves(name) && !overlay_.names.contains(name)) want(text(peft_prefix, name), shape);
    if (is_table(name) && !config_.saves(name) && overlay_.names.contains(name)) config_.stores_tables = true;
  }
  for (const auto& [name, in_file] : stored_names_) {
    const bool is_copy =
        is_idle(name) || (tied && !config_.embedding_tokens.empty() && name == stored_rows(head_module));
    if (is_copy) continue;
    if (names_foreign(unwrapped(name), model.names())) {
      foreign_.insert(name.substr(peft_prefix.size()));
    } else if (names_unused(unwrapped(name), model.names())) {
      unused_.insert(name.substr(peft_prefix.size()));
    } else if (!overlay_.names.contains(unwrapped(name))) {
      stored[name] = Tensor::placeholder(file_.shape(in_file), {file_.dtype(in_file)});
    }
  }
  try {
    pb::detail::match_state(wanted, stored, {}, file_.path().native());
  } catch (InputError& error) {
    if (!base_.model.empty()) error.wrap("", "\n  the adapter was made for " + base_.model);
    throw;
  }
  std::erase_if(config_.targets, [&](const std::string& target) { return !has_target(model, target); });
  // A family may have both a text-only class and a multimodal one. The adapter stays with that which it was made for.
  const std::vector<std::string>& prefixes = model.names().adapter_prefixes;
  const bool is_nested = std::ranges::any_of(
      stored_names_, [](const auto& entry) { return entry.second.starts_with(text(peft_prefix, nested_prefix)); });
  base_.prefix = is_nested && std::ranges::count(prefixes, nested_prefix) > 0 ? nested_prefix : prefixes[0];
  require<InputError>(has_matrices, file_.path().native(), ": the adapter has no matrices");
}

Tensor Adapter::load_tensor(const std::string& name) const {
  const auto found = stored_names_.find(name);
  return file_.load(found == stored_names_.end() ? name : found->second).copy({});
}

Lora Adapter::load(std::string_view projection) const {
  if (!config_.adapts(projection)) return {};
  const auto matrix = [&](std::string_view suffix) { return load_tensor(text(peft_prefix, projection, suffix)); };
  return {matrix(lora_a_suffix), matrix(lora_b_suffix), config_.scale(), config_.dropout};
}

Tensor Adapter::load_rows(std::string_view table) const {
  return tokens_of(config_, table).empty() ? Tensor() : load_tensor(stored_rows(table));
}

Lora Adapter::load_foreign(const std::string& module) const {
  const std::string a = text(module, lora_a_suffix), b = text(module, lora_b_suffix);
  if (!foreign_.contains(a) || !foreign_.contains(b)) return {};
  Lora lora{load_tensor(text(peft_prefix, a)), load_tensor(text(peft_prefix, b)), config_.scale()};
  const auto has_rank = [&](const Tensor& t, int axis) {
    return t.shape().rank() == 2 && t.shape()[axis] == config_.rank;
  };
  return has_rank(lora.a, 0) && has_rank(lora.b, 1) ? lora : Lora{};
}

std::vector<std::string> Adapter::foreign_changes() const {
  std::set<std::string> changed;
  for (const std::string& name : foreign_) {
    const bool is_matrix = name.ends_with(lora_a_suffix) || name.ends_with(lora_b_suffix);
    changed.insert(is_matrix ? module_of(module_of(name)) : name);
  }
  std::erase_if(changed, [&](const std::string& module) {
    const Tensor b = load_foreign(module).b;
    return b.defined() && std::ranges::count(b.to_vector<float>(), 0.0F) == b.numel();
  });
  return {changed.begin(), changed.end()};
}

void Adapter::copy_into(const Decoder& decoder) const {
  for (const auto& [name, projection] : decoder.projections()) {
    const Lora stored = load(name);
    if (!stored.a.defined()) continue;
    assign(projection->lora().a, stored.a);
    assign(projection->lora().b, stored.b);
  }
  for (const auto& [name, table] :
       {std::pair{embedding_module, &decoder.embedding()}, {head_module, &decoder.head()}}) {
    const Tensor stored = load_rows(name);
    if (stored.defined()) assign(table->rows().detached().narrowed(0, 0, stored.rows()), stored);
  }
}

void Adapter::apply(const Decoder& decoder) const {
  const Scoped unused_draws(generator(), Generator{});
  add_lora(decoder, config_);
  copy_into(decoder);
}

}  // namespace pb::lm
