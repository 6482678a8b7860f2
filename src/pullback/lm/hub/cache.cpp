#include <pullback/io/file.h>
#include <pullback/lm/families/family.h>
#include <pullback/lm/hub/bnb.h>
#include <pullback/lm/hub/cache.h>
#include <pullback/lm/hub/other_weights.h>
#include <pullback/lm/text/folders.h>
#include <pullback/lm/text/naming.h>

#include <cstdlib>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

/// What the hub allows in an owner's or a repository's name, all of which is safe in a shell's command.
bool is_hub_word(std::string_view word) {
  constexpr std::string_view allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.";
  return !word.empty() && word[0] != '.' && word[0] != '-' && word.find_first_not_of(allowed) == std::string::npos;
}

/// In huggingface_hub's order of precedence.
fs::path hub_cache() {
  const auto variable = [](const char* name) -> std::string {
    const char* value = std::getenv(name);
    return value ? value : "";
  };
  const std::string home = variable("HOME");
  for (const auto& [name, below] : {std::pair{"HF_HUB_CACHE", ""},
                                    {"HUGGINGFACE_HUB_CACHE", ""},
                                    {"HF_HOME", "/hub"},
                                    {"XDG_CACHE_HOME", "/huggingface/hub"}}) {
    const std::string value = variable(name);
    if (!value.empty()) return (value.starts_with("~/") ? home + value.substr(1) : value) + below;
  }
  return home + "/.cache/huggingface/hub";
}

}  // namespace

fs::path find_folder(const fs::path& name, const char* needed) {
  if (is_there(name)) return name;
  const std::string owner = name.parent_path().string(), repository = name.filename().string();
  require<InputError>(is_hub_word(owner) && is_hub_word(repository), name.string(), ": there is no such folder");

  const fs::path cache = hub_cache(), entry = cache / text("models--", owner, "--", repository);
  std::string revision = is_there(entry / "refs/main") ? read_file(entry / "refs/main") : "";
  revision.erase(revision.find_last_not_of(" \r\n") + 1);
  // Weights in any format count, since the reader of the folder names those that it cannot use.
  fs::path snapshot = entry / "snapshots" / revision;
  const bool is_cached =
      is_hub_word(revision) && (needed ? is_there(snapshot / needed) : !other_weights(snapshot).empty());
  if (!is_cached && !needed && is_hub_word(revision) && is_there(snapshot / "config.json")) {
    const JsonFields config = JsonFields::read(snapshot / "config.json");  // these throw if its weights are of no use
    read_architecture(config);
    declares_nf4(config);
  }
  require<InputError>(is_cached, name.string(),
                      ": there is no such folder, and no such model in the Hugging Face cache (", cache.string(),
                      ")\n  if it is on the hub, download it with: hf download ", name.string(),
                      needed ? " --exclude '*.safetensors'" : "");
  return snapshot;
}

std::string hub_name_or_path(const fs::path& name) {
  const fs::path snapshots = (name / "").lexically_normal().parent_path().parent_path();
  constexpr std::string_view prefix = "models--";
  std::string entry = snapshots.parent_path().filename();
  if (snapshots.filename() != "snapshots" || !entry.starts_with(prefix)) return name;
  entry.erase(0, prefix.size());
  if (const std::size_t gap = entry.find("--"); gap != std::string::npos) entry.erase(gap, 1)[gap] = '/';
  return entry;
}

ChatTemplate find_chat_template(const fs::path& name, const fs::path& folder) {
  std::error_code ignored;
  const bool is_file = is_there(name) ? !fs::is_directory(name, ignored) : name.extension() == ".jinja";
  if (is_file && name.extension() != ".json") return ChatTemplate::from_file(name, folder);
  const std::optional<StoredTemplate> stored =
      is_file ? StoredTemplate::read_config(name)
      : name == "chatml" && !is_there(name)
          ? StoredTemplate{ChatTemplate::for_bytes().source(), "chatml"}
          : StoredTemplate::read(naming("--chat-template", [&] { return find_folder(name, "tokenizer_config.json"); }));
  require<InputError>(stored.has_value(), name.string(), ": it has no chat template",
                      is_file ? "; if there is a chat_template.jinja beside it, give their folder" : "");
  ChatTemplate found(*stored);  // NOLINT(bugprone-unchecked-optional-access)
  if (!folder.empty()) found.read_special_tokens(folder);
  return found;
}

}  // namespace pb::lm
