#include <pullback/lm/finetuning_inputs.h>
#include <pullback/lm/folders.h>

#include <cmath>
#include <cstring>
#include <set>

// NOLINTBEGIN(bugprone-unchecked-optional-access): the settings are filled before anything reads them.
namespace pb::lm {
namespace {

namespace fs = std::filesystem;

constexpr Index default_seq_len = 2048;

LoraConfig choose_lora(RunSettings& s, const ModelFiles& files) {
  LoraConfig config = files.adapter ? files.adapter->config() : LoraConfig{.targets = default_targets(files.base)};
  set_default(s.lora_rank, config.rank);
  set_default(s.lora_alpha, files.adapter ? config.alpha : 2 * static_cast<double>(*s.lora_rank));
  set_default(s.lora_dropout, config.dropout);
  set_default(s.lora_targets, comma_separated(config.targets));
  const std::set<std::string> targets = s.lora_target_names();
  config.dropout = *s.lora_dropout;
  if (files.adapter) {
    const auto keep = [&](bool same, const char* name, const auto& value) {
      require<InputError>(same, name, " cannot change when --adapter is continued: it has ", value);
    };
    keep(s.lora_rank == config.rank, "--lora-rank", config.rank);
    keep(s.lora_alpha == config.alpha, "--lora-alpha", config.alpha);
    keep(targets == std::set(config.targets.begin(), config.targets.end()), "--lora-targets",
         comma_separated(config.targets));
    return config;
  }
  config.rank = *s.lora_rank;
  config.alpha = *s.lora_alpha;
  config.targets.assign(targets.begin(), targets.end());
  check_targets(config, files.base);
  return config;
}

/// Takes whole records, since the examples of one chat share their text.
Records hold_out(Records& records, double share, std::uint64_t seed) {
  const Index total = std::ssize(records.items);
  const Index count = std::max<Index>(1, std::llround(share * static_cast<double>(total)));
  require<InputError>(count < total, "--val ", share, " leaves none of the ", total, " records to train on");
  Shuffler shuffler(total, count, ~seed);
  const std::span<const Index> drawn = shuffler.at(0);
  const std::set<Index> chosen(drawn.begin(), drawn.end());
  Records held{records.source + " (held out)", {}};
  std::vector<Record> all = std::exchange(records.items, {});
  for (Index i = 0; i < total; ++i) (chosen.contains(i) ? held : records).items.push_back(std::move(all[i]));
  return held;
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

}  // namespace

FinetuningInputs FinetuningInputs::read(RunSettings& s) {
  s.check();
  require<InputError>(s.model && !s.model->empty(), "--model is required");
  require<InputError>(s.data && !s.data->empty(), "--data is required");
  set_default(s.full, false);
  set_default(s.seq_len, default_seq_len);
  if (*s.full) {
    require<InputError>(s.quant != Quant::nf4, "--full cannot train quantised weights; leave out --quant nf4");
    require<InputError>(!s.adapter, "--full takes no --adapter; merge it into the model first");
    require<InputError>(!s.lora_rank && !s.lora_alpha && !s.lora_dropout && !s.lora_targets,
                        "--full makes no adapter; leave out the --lora options");
  }

  const std::optional<double> share = s.val_fraction();
  Records records = read_records(*s.data), held;
  if (s.val && !share) held = read_records(*s.val);
  if (share > 0.0) held = hold_out(records, *share, s.seed.value_or(0));

  FinetuningInputs inputs{ModelFiles({*s.model, s.adapter, s.quant})};
  ModelFiles& files = inputs.files;
  require<InputError>(!*s.full || !files.base.is_quantized(), *s.model,
                      ": --full cannot train quantised weights; give the unquantised model");
  if (!*s.full) {
    if (!s.quant && !(files.adapter && files.adapter->has_record())) files.quant = Quant::nf4;
    inputs.lora = choose_lora(s, files);
  }
  set_default(s.quant, files.quant);

  std::optional<ChatTemplate> chat;
  if (records.has_chats() || held.has_chats() || s.chat_template) chat = files.chat_template(s.chat_template);
  if (files.adapter && !chat) inputs.chat_template = files.adapter->chat_template();
  if (chat) inputs.chat_template = chat->source();
  const auto examples = [&](const Records& from) {
    return std::make_shared<RecordDataset>(from, *files.base.tokenizer(), chat, *s.seq_len + 1);
  };
  inputs.training = examples(records);
  if (!held.items.empty()) inputs.validation = examples(held);

  // For resuming from another folder. A hub name stays as it is.
  for (std::optional<std::string>* path : {&s.model, &s.adapter, &s.data, &s.val, &s.chat_template}) {
    if (*path && is_there(**path) && !(path == &s.val && share)) *path = fs::absolute(**path).string();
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
  if (files.adapter->config().rank_stabilized) hash = hash_bytes("use_rslora", hash);  // which no setting records
  for (const auto& [weight, shape] : files.base.projections()) {
    const Lora lora = files.adapter->load(weight.substr(0, weight.rfind('.')));
    if (!lora.a.defined()) continue;
    for (const Tensor& matrix : {lora.a, lora.b}) {
      hash = hash_bytes({static_cast<const char*>(matrix.address()), static_cast<std::size_t>(matrix.bytes())}, hash);
    }
  }
  return hash;
}

}  // namespace pb::lm
// NOLINTEND(bugprone-unchecked-optional-access)
