#include <pullback/lm/hub/small_files.h>
#include <pullback/lm/prompt.h>
#include <pullback/lm/text/json.h>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

constexpr const char* generation_name = "generation_config.json";
constexpr std::array tokenizer_names{
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json",
    "merges.txt",     "tokenizer.model"};

/// What transformers needs beside the weights to read images, video and sound.
constexpr std::array processor_names{"preprocessor_config.json", "processor_config.json",
                                     "video_preprocessor_config.json"};

void copy_if_there(const fs::path& folder, const fs::path& name, SmallFiles& files) {
  const fs::path file = folder / name;
  if (!is_there(file)) return;
  // Other programs read only plain UTF-8.
  const bool is_parsed = file.extension() == ".json" || file.extension() == ".jinja";
  files[name] = is_parsed ? read_description(file) : std::string(MappedFile(file).bytes());
}

/// As they are, since other programs may make sense of what this one cannot.
void copy_templates(const fs::path& folder, SmallFiles& files) {
  copy_if_there(folder, template_name, files);
  std::error_code error;
  for (fs::directory_iterator entry(folder / further_templates, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().extension() == ".jinja")
      copy_if_there(folder, further_templates / entry->path().filename(), files);
  }
}

void add_template(const StoredTemplate& chat, const fs::path& tokenizer_folder, SmallFiles& files) {
  files[template_name] = chat.source;
  for (const auto& [name, source] : chat.variants) files[text(further_templates, '/', name, ".jinja")] = source;
  const auto config = files.find("tokenizer_config.json");  // where older readers look
  if (config == files.end() || StoredTemplate::is_in(tokenizer_folder, chat.source)) return;
  JsonFields fields(config->second, tokenizer_folder / config->first);
  fields.set("chat_template", chat.source);
  config->second = fields.dump();
}

/// Adds a generation config, if the base's would not stop other programs where the template ends a turn.
void add_stop(const StoredTemplate& chat, const ModelFolder& base, SmallFiles& files) {
  std::optional<ChatTemplate> chat_template;
  try {
    chat_template.emplace(chat.source);
  } catch (const InputError&) {
    return;  // other programs may know more of Jinja
  }
  chat_template->read_special_tokens(base.tokenizer_path());
  const std::optional<Token> end = end_of_turn(*chat_template, *base.tokenizer());
  std::vector<Index> stops(base.stop_tokens().begin(), base.stop_tokens().end());
  if (!end || std::ranges::count(stops, *end) > 0) return;
  stops.push_back(*end);
  JsonFields fields = JsonFields::read_if_there(base.path() / generation_name);
  fields.set("eos_token_id", stops);
  files[generation_name] = fields.dump();
}

std::string config_json(const ModelFolder& base, DType dtype) {
  JsonFields config = JsonFields::read(base.path() / "config.json");
  config.erase("quantization_config");
  config.erase("_name_or_path");  // of another model, and often a local path
  const std::string dtype_name = dtype == DType::bf16 ? "bfloat16" : "float32";
  if (config.has("dtype")) config.set("dtype", dtype_name);
  if (config.has("torch_dtype") || !config.has("dtype")) config.set("torch_dtype", dtype_name);
  const bool states_tie = base.was_untied() || base.tie_is_disputed();
  if (states_tie) config.set("tie_word_embeddings", base.config().tied);
  if (!config.has_object("text_config")) {
    config.set("vocab_size", base.config().vocabulary);
    return config.dump();
  }
  JsonFields inner = config.object("text_config");
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (inner.has(key)) inner.set(key, dtype_name);
  }
  inner.set("vocab_size", base.config().vocabulary);
  if (states_tie) inner.set("tie_word_embeddings", base.config().tied);
  config.set_object("text_config", inner);
  return config.dump();
}

}  // namespace

StoredTemplate with_variants(StoredTemplate chat, const ModelFolder& base) {
  if (!chat.variants.empty() || !StoredTemplate::is_in(base.path(), chat.source)) return chat;
  return StoredTemplate::read(base.path()).value_or(chat);
}

SmallFiles tokenizer_files(const ModelFolder& base, const std::optional<StoredTemplate>& chat) {
  const fs::path& folder = base.tokenizer_path();
  SmallFiles all;
  for (const char* name : tokenizer_names) copy_if_there(folder, name, all);
  if (chat) {
    add_template(*chat, folder, all);
    if (!base.checkpoint()) add_stop(*chat, base, all);
  } else if (folder == base.path()) {
    copy_templates(folder, all);
  } else if (const std::optional<StoredTemplate> own = StoredTemplate::read(base.path())) {
    add_template(*own, folder, all);
  }
  return all;
}

SmallFiles whole_model_files(const ModelFolder& base, const std::optional<StoredTemplate>& chat, DType dtype) {
  SmallFiles all = tokenizer_files(base, chat);
  copy_if_there(base.path(), "LICENSE", all);
  for (const char* name : processor_names) copy_if_there(base.path(), name, all);
  // An older processor's own copy of the template, which would hide a new one.
  if (!chat || StoredTemplate::is_in(base.path(), chat->source)) copy_if_there(base.path(), "chat_template.json", all);
  if (!all.contains(generation_name)) copy_if_there(base.path(), generation_name, all);
  if (!base.checkpoint()) all["config.json"] = config_json(base, dtype);
  return all;
}

void require_room(const fs::path& folder, const SmallFiles& files) {
  const auto require_free = [&](const std::string& name, bool is_same) {
    require<InputError>(is_same || !is_there(folder / name), folder.string(), ": the folder already holds a ", name,
                        ", which is a name of the result's; choose another --out");
  };
  for (const auto& [name, bytes] : files) {
    std::error_code ignored;
    require_free(name, fs::file_size(folder / name, ignored) == bytes.size() && read_file(folder / name) == bytes);
  }
  for (const char* name : tokenizer_names) require_free(name, files.contains(name));
  for (const char* name : {template_name, generation_name, "model.safetensors"})
    require_free(name, files.contains(name));
}

}  // namespace pb::lm
