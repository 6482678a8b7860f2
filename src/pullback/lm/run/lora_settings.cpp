#include <pullback/lm/data/untrained_rows.h>
#include <pullback/lm/run/lora_settings.h>

#include <charconv>
#include <sstream>

// NOLINTBEGIN(bugprone-unchecked-optional-access): the settings are filled before anything reads them.
namespace pb::lm {
namespace {

std::vector<std::string> targets_of(const RunSettings& s, const ModelFolder& base) {
  std::set<std::string> names = s.lora_target_names();
  if (names.erase("all-linear") > 0) {
    for (const std::string& kind : all_targets(base)) names.insert(kind);
  }
  return {names.begin(), names.end()};
}

bool adapt_alike(const LoraConfig& a, const LoraConfig& b, const ModelFolder& base) {
  return std::ranges::all_of(base.projections(), [&](const auto& entry) {
    const std::string name = entry.first.substr(0, entry.first.rfind('.'));
    return a.adapts(name) == b.adapts(name);
  });
}

std::vector<Index> parse_tokens(std::string list) {
  std::vector<Index> tokens;
  if (list == "none") return tokens;
  std::ranges::replace(list, ',', ' ');
  std::istringstream words(list);
  for (std::string word; words >> word;) {
    const auto [end, status] = std::from_chars(word.data(), word.data() + word.size(), tokens.emplace_back());
    require<InputError>(status == std::errc() && end == word.data() + word.size(),
                        "--trainable-tokens takes ids with commas between them, or none; got \"", word, '"');
  }
  return tokens;
}

}  // namespace

LoraConfig choose_lora(RunSettings& s, const ModelFiles& files) {
  const LoraConfig start = files.adapter ? files.adapter->config() : LoraConfig{.targets = default_targets(files.base)};
  set_default(s.lora_rank, start.rank);
  set_default(s.lora_alpha, files.adapter ? start.alpha : 2 * static_cast<double>(*s.lora_rank));
  set_default(s.lora_dropout, start.dropout);
  set_default(s.lora_targets, comma_separated(start.targets));
  LoraConfig config = start;
  config.rank = *s.lora_rank;
  config.alpha = *s.lora_alpha;
  config.dropout = *s.lora_dropout;
  config.targets = targets_of(s, files.base);
  check_targets(config, files.base);
  if (!files.adapter) return config;

  const auto keep = [&](bool same, const char* name, const auto& value) {
    require<InputError>(same, name, " cannot change when --adapter is continued: it has ", value);
  };
  keep(config.rank == start.rank, "--lora-rank", start.rank);
  keep(config.alpha == start.alpha, "--lora-alpha", start.alpha);
  keep(adapt_alike(config, start, files.base), "--lora-targets", comma_separated(start.targets));
  return config;
}

void choose_tokens(RunSettings& s, const ModelFolder& base, const Dataset& data, LoraConfig& config) {
  if (!s.trainable_tokens) {
    const std::vector<Index> found = base.was_untied() ? std::vector<Index>() : untrained_tokens(base, data);
    s.trainable_tokens = found.empty() ? "none" : comma_separated(found);
  }
  const std::vector<Index> tokens = parse_tokens(*s.trainable_tokens);
  require<InputError>(
      tokens.empty() || !base.was_untied(),
      "--trainable-tokens: PEFT could not load more tokens with an adapter that unties the head; merge it first");
  const auto add_to = [&](const char* table, std::vector<Index>& listed) {
    if (config.saves(table)) return;
    std::set<Index> seen(listed.begin(), listed.end());
    std::ranges::copy_if(tokens, std::back_inserter(listed), [&](Index token) { return seen.insert(token).second; });
  };
  add_to(embedding_module, config.embedding_tokens);
  if (!base.config().tied) add_to(head_module, config.head_tokens);
  check_targets(config, base);
}

}  // namespace pb::lm
// NOLINTEND(bugprone-unchecked-optional-access)
