#include <pullback/lm/hub/cache.h>
#include <pullback/lm/hub/small_files.h>
#include <pullback/lm/merge.h>
#include <pullback/lm/prompt.h>
#include <pullback/lm/run/finetuning_inputs.h>
#include <pullback/lm/run/lora_settings.h>
#include <pullback/lm/run/run_data.h>

#include <cstring>
#include <set>

// NOLINTBEGIN(bugprone-unchecked-optional-access): the settings are filled before anything reads them.
namespace pb::lm {
namespace {

namespace fs = std::filesystem;

/// What --seq-len is at most by default. The context of a model that `train` wrote is only a window, which slides.
Index longest_input(const ModelFolder& base) {
  constexpr Index usual = 2048;
  return base.checkpoint() || base.max_length() == 0 ? std::max(base.max_length(), usual) : base.max_length();
}

/// It sees the same date for the whole run. Only a new run is refused for its markers.
std::optional<ChatTemplate> choose_template(FinetuningInputs& inputs, RunSettings& s, bool train, bool is_resumed) {
  std::optional<ChatTemplate> chat = inputs.files.chat_template(s.chat_template);
  if (!chat) return chat;
  if (is_resumed) chat->set_date(s.date.value_or(""));  // the first release had none
  if (!is_resumed && chat->reads_date()) s.date = chat->date();
  const Tokenizer& tokenizer = *inputs.files.base.tokenizer();
  if (const auto warning = s.chat_template ? check_markers(*chat, tokenizer, train && !is_resumed) : std::nullopt) {
    inputs.warnings.push_back(*warning);
  }
  inputs.turn_end = end_of_turn(*chat, tokenizer);
  return chat;
}

void make_examples(FinetuningInputs& inputs, RunSettings& s, const RunRecords& records,
                   const std::optional<ChatTemplate>& chat) {
  const Tokenizer& tokenizer = *inputs.files.base.tokenizer();
  const Index most_tokens = s.seq_len.value_or(longest_input(inputs.files.base)) + 1;
  const auto examples_of = [&](const Records& from) {
    if (!began_with_release(s)) return std::make_shared<RecordDataset>(from, tokenizer, chat, most_tokens);
    auto [examples, lines] = released_examples(from, tokenizer, chat, most_tokens);
    return std::make_shared<RecordDataset>(std::move(examples), std::move(lines));
  };
  inputs.training = examples_of(records.training);
  if (!records.held.items.empty()) inputs.validation = examples_of(records.held);
  set_default(s.seq_len,
              std::max(inputs.training->longest(), inputs.validation ? inputs.validation->longest() : 0) - 1);
}

/// Continues `hash`. It takes eight bytes at a time, since a model has billions.
std::uint64_t hash_bytes(std::string_view bytes, std::uint64_t hash) {
  const auto add = [&](const char* start, std::size_t count) {
    std::uint64_t word = 0;
    std::memcpy(&word, start, count);
    hash = (hash ^ word) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 32;
  };
  for (; bytes.size() > 8; bytes.remove_prefix(8)) add(bytes.data(), 8);
  if (!bytes.empty()) add(bytes.data(), bytes.size());
  return hash;
}

/// An adapter is published with it, so it is no path but one that the user typed.
std::string public_name(const std::string& model, bool was_typed) {
  const fs::path name = hub_name_or_path(model);
  return was_typed || name.is_relative() ? name : (name / "").parent_path().filename();
}

/// The result holds only matrices that the text model uses.
void leave_foreign(const Adapter& adapter, std::vector<std::string>& warnings) {
  if (const std::vector<std::string> changed = adapter.foreign_changes(); !changed.empty()) {
    fail<InputError>(adapter.path().native(), ": the adapter changes ", changed[0],
                     ", which is outside the text model, and the result would lose that",
                     "\n  merge the adapter, and fine-tune the merged model");
  }
  if (const std::set<std::string>& unused = adapter.unused_tensors(); !unused.empty()) {
    warnings.push_back(text("the adapter's ", unused.size(), " tensors for modules that the model never runs, such as ",
                            *unused.begin(), ", change nothing and are left out"));
  }
  const std::set<std::string>& idle = adapter.foreign_tensors();
  if (idle.empty()) return;
  warnings.push_back(text("the adapter's ", idle.size(), " matrices outside the text model, such as ", *idle.begin(),
                          ", change nothing and are left out"));
}

void prepare_result(FinetuningInputs& inputs, const RunSettings& s, const std::optional<ChatTemplate>& chat) {
  const ModelFolder& base = inputs.files.base;
  const std::optional<StoredTemplate> stored = chat ? chat->stored() : inputs.files.adapter_template();
  if (!inputs.lora) {
    inputs.result_dtype = s.dtype == DType::bf16 ? base.dtype() : DType::fp32;
    inputs.small_files = whole_model_files(base, stored, inputs.result_dtype);
  } else if (stored || base.tokenizer_path() != base.path()) {
    inputs.small_files = tokenizer_files(base, stored);  // transformers reads a template only beside a tokenizer
  }
  inputs.base_name = *s.model_name;
}

}  // namespace

FinetuningInputs FinetuningInputs::read(RunSettings& s, bool train) {
  const bool is_resumed = s.model_hash.has_value();
  s.check();
  require<InputError>(s.model && !s.model->empty(), "--model is required");
  set_default(s.full, false);
  if (*s.full) {
    require<InputError>(s.quant != Quant::nf4, "--full cannot train quantised weights; leave out --quant nf4");
    require<InputError>(!s.adapter, "--full takes no --adapter; merge it into the model first");
    require<InputError>(!s.lora_rank && !s.lora_alpha && !s.lora_dropout && !s.lora_targets && !s.trainable_tokens,
                        "--full makes no adapter; leave out the --lora options and --trainable-tokens");
  }

  const RunRecords records = read_run_records(s);
  FinetuningInputs inputs{ModelFiles({*s.model, s.adapter, s.quant}, !began_with_release(s))};
  inputs.notes = records.training.notes;
  inputs.notes += records.held.notes;
  ModelFiles& files = inputs.files;
  require<InputError>(!*s.full || !files.base.is_quantized(), *s.model,
                      ": --full cannot train quantised weights; give the unquantised model");
  if (!*s.full) {
    if (!s.quant && !files.adapter) files.quant = Quant::nf4;
    inputs.lora = choose_lora(s, files);
  }
  set_default(s.quant, files.quant);
  set_default(s.model_name, public_name(*s.model, !is_resumed));
  if (began_with_release(s)) files.base.drop_attention_dropout();  // it has trained without so far

  const bool needs_template = records.training.has_chats() || records.held.has_chats() || s.chat_template;
  const std::optional<ChatTemplate> chat =
      needs_template ? choose_template(inputs, s, train, is_resumed) : std::nullopt;
  make_examples(inputs, s, records, chat);
  if (!train) return inputs;
  if (files.adapter) leave_foreign(*files.adapter, inputs.warnings);
  if (began_with_release(s) && inputs.lora) set_default(s.trainable_tokens, "none");
  if (inputs.lora) choose_tokens(s, files.base, *inputs.training, *inputs.lora);
  prepare_result(inputs, s, chat);

  // For resuming from another folder. A hub name stays as it is.
  for (std::optional<std::string>* path : {&s.model, &s.adapter, &s.chat_template}) {
    if (*path && is_there(**path)) *path = fs::absolute(**path).string();
  }
  return inputs;
}

std::uint64_t FinetuningInputs::model_fingerprint() const {
  std::uint64_t hash = 0;
  const auto add = [&](const fs::path& file) { hash = hash_bytes(MappedFile(file).bytes(), hash); };
  if (const std::optional<Checkpoint>& checkpoint = files.base.checkpoint()) {
    add(checkpoint->path());
  } else {
    add(files.base.path() / "config.json");
    const Shards shards(files.base.path());
    std::set<fs::path> weights;
    for (const std::string& name : shards.names()) weights.insert(shards.file_of(name).path());
    std::ranges::for_each(weights, add);
  }
  if (!files.adapter) return hash;
  const auto add_tensor = [&](const Tensor& t) {
    if (t.defined())
      hash = hash_bytes({static_cast<const char*>(t.address()), static_cast<std::size_t>(t.bytes())}, hash);
  };
  if (files.adapter->config().rank_stabilized) hash = hash_bytes("use_rslora", hash);  // which no setting records
  for (const auto& [weight, shape] : files.base.projections()) {
    const Lora lora = files.adapter->load(weight.substr(0, weight.rfind('.')));
    if (!lora.a.defined()) continue;
    add_tensor(lora.a);
    add_tensor(lora.b);
  }
  for (const char* table : {embedding_module, head_module}) add_tensor(files.adapter->load_rows(table));
  for (const auto& [name, shape] : files.base.tensors()) {
    if (files.adapter->overlay().names.contains(name)) add_tensor(files.base.load(name, {}));
  }
  return hash;
}

Model FinetuningInputs::load(TensorOptions options) const {
  Model model{files.base.load_decoder(files.quant, options), files.base.tokenizer(), files.base.stop_tokens()};
  if (lora) add_lora(model.decoder, *lora);
  if (files.adapter) files.adapter->copy_into(model.decoder);
  return model;
}

NamedTensors FinetuningInputs::initial_weights(const Decoder& decoder) const {
  const bool starts_wider = lora ? files.adapter.has_value() : files.base.dtype() != DType::bf16;
  if (!starts_wider || decoder.options().dtype != DType::bf16) return {};
  NamedTensors all;
  for (const auto& [name, parameter] : decoder.parameters()) {
    if (parameter.wants_grad())
      all[name] = files.base.tensors().contains(name) ? files.base.load(name, {}) : parameter.detached();
  }
  for (const auto& [name, projection] : decoder.projections()) {
    const Lora stored = files.adapter ? files.adapter->load(name) : Lora{};
    if (!stored.a.defined()) continue;
    all[name + ".lora_A.weight"] = stored.a;
    all[name + ".lora_B.weight"] = stored.b;
  }
  return all;
}

void FinetuningInputs::check_room(const fs::path& out) const { require_room(out, small_files); }

void FinetuningInputs::save_result(const fs::path& out, const NamedTensors& weights) const {
  write_files(out, small_files);
  if (!lora) return detail::save_weights(out, weights, files.base, result_dtype);
  NamedTensors all = weights;
  for (const char* table : {embedding_weight, head_weight}) {
    const bool is_frozen = files.base.tensors().contains(table) && !all.contains(table);
    if (lora->stores_tables && is_frozen) all[table] = files.base.load(table, {files.base.dtype()});
  }
  const std::string& prefix = files.adapter ? files.adapter->base().prefix : files.base.names().adapter_prefixes[0];
  save_adapter(out, all, *lora, {.model = base_name, .quant = files.quant, .prefix = prefix});
}

}  // namespace pb::lm
// NOLINTEND(bugprone-unchecked-optional-access)
