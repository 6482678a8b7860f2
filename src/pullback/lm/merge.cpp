#include <pullback/io/safetensors_stream.h>
#include <pullback/lm/folders.h>
#include <pullback/lm/json_text.h>
#include <pullback/lm/merge.h>
#include <pullback/lm/model_files.h>
#include <pullback/lm/prompt.h>
#include <pullback/lm/tokenizer_config.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/matmul.h>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

/// What other programs look for beside the weights.
constexpr std::array companions{
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",      "vocab.json",
    "merges.txt",     "tokenizer.model",       "chat_template.jinja",     "generation_config.json", "LICENSE"};

Tensor merged(const ModelFiles& files, const std::string& name, DType dtype) {
  const ModelFolder& base = files.base;
  const bool adaptable = files.adapter && base.projections().contains(name);
  const Lora lora = adaptable ? files.adapter->load(name.substr(0, name.rfind('.'))) : Lora{};
  const DType working = lora.a.defined() ? DType::fp32 : dtype;
  const Tensor weight = base.is_nf4(name, files.quant) ? nf4_dequantize(base.load_nf4(name, Device::cpu), working)
                                                       : base.load(name, {working});
  return lora.a.defined() ? (weight + lora.scale * matmul(lora.b, lora.a)).copy({dtype}) : weight;
}

/// A new one, if the base's would not stop other programs where this template ends a turn.
std::optional<std::string> generation_config(const ModelFolder& base, const std::string& chat) {
  std::optional<ChatTemplate> chat_template;
  try {
    chat_template.emplace(chat);
  } catch (const InputError&) {
    return std::nullopt;  // other programs may know more of Jinja
  }
  chat_template->read_special_tokens(base.path());
  const std::optional<Token> end = end_of_turn(*chat_template, *base.tokenizer());
  std::vector<Index> stops(base.stop_tokens().begin(), base.stop_tokens().end());
  if (!end || std::ranges::count(stops, *end) > 0) return std::nullopt;
  stops.push_back(*end);
  JsonFields fields = JsonFields::read_if_there(base.path() / "generation_config.json");
  fields.set("eos_token_id", stops);
  return fields.dump();
}

void add_further_templates(const fs::path& folder, std::map<std::string, std::string>& files) {
  std::error_code error;
  for (fs::directory_iterator entry(folder / further_templates, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().extension() == ".jinja")
      files[further_templates / entry->path().filename()] = read_description(entry->path());
  }
}

/// Every file but the weights, by name.
std::map<std::string, std::string> small_files(const ModelFolder& base, const std::optional<std::string>& chat,
                                               DType dtype) {
  const fs::path& folder = base.path();
  std::map<std::string, std::string> all;
  for (const char* name : companions) {
    const fs::path file = folder / name;
    if (!is_there(file)) continue;
    // Other programs read only plain UTF-8.
    const bool is_parsed = file.extension() == ".json" || file.extension() == ".jinja";
    all[name] = is_parsed ? read_description(file) : std::string(MappedFile(file).bytes());
  }
  if (!chat || StoredTemplate::is_in(folder, *chat)) {
    add_further_templates(folder, all);
  } else {
    all["chat_template.jinja"] = *chat;
    if (const auto found = all.find("tokenizer_config.json"); found != all.end()) {  // where older readers look
      JsonFields fields(found->second, folder / found->first);
      fields.set("chat_template", *chat);
      found->second = fields.dump();
    }
  }
  if (base.checkpoint()) return all;
  if (const std::optional<std::string> config = chat ? generation_config(base, *chat) : std::nullopt) {
    all["generation_config.json"] = *config;
  }
  JsonFields config = JsonFields::read(folder / "config.json");
  config.erase("quantization_config");
  const std::string dtype_name = dtype == DType::bf16 ? "bfloat16" : "float32";
  if (config.has("dtype")) config.set("dtype", dtype_name);
  if (config.has("torch_dtype") || !config.has("dtype")) config.set("torch_dtype", dtype_name);
  all["config.json"] = config.dump();
  return all;
}

void write_model(const fs::path& out, const ModelFolder& base, const std::map<std::string, std::string>& others,
                 DType dtype, const std::function<Tensor(const std::string&)>& weight) {
  const std::optional<Checkpoint>& checkpoint = base.checkpoint();
  NamedTensors outline;
  for (const auto& [name, shape] : base.tensors()) {
    outline[name] = Tensor::placeholder(shape, {base.dtype_in(dtype, name)});
  }
  for (const auto& [name, bytes] : others) {
    make_folder((out / name).parent_path());
    write_file(out / name, bytes);
  }
  // Last, so that a folder with weights is complete.
  stream_safetensors(out / (checkpoint ? checkpoint_name : "model.safetensors"), outline, weight,
                     checkpoint ? checkpoint->file().metadata() : Metadata{{"format", "pt"}});
}

}  // namespace

void save_model(const fs::path& out, const Decoder& decoder, const ModelFolder& base,
                const std::optional<std::string>& chat_template) {
  const DType dtype = decoder.options().dtype == DType::bf16 ? DType::bf16 : DType::fp32;
  const NamedTensors weights = decoder.parameters();
  make_folder(out);
  write_model(out, base, small_files(base, chat_template, dtype), dtype,
              [&](const std::string& name) { return weights.at(name).detached().copy({base.dtype_in(dtype, name)}); });
}

void detail::check_small_files(const ModelFolder& base, const std::optional<std::string>& chat_template) {
  small_files(base, chat_template, DType::fp32);
}

void merge(const ModelSource& source, const fs::path& out, DType dtype, const std::function<bool()>& stop) {
  require<InputError>(dtype == DType::bf16 || dtype == DType::fp32, "merge writes bf16 or fp32, not ", dtype);
  const ModelFiles files(source);
  std::map<std::string, std::string> others =
      small_files(files.base, files.adapter ? files.adapter->chat_template() : std::nullopt, dtype);
  if (files.adapter && !files.adapter->has_record()) add_further_templates(files.adapter->path(), others);

  std::error_code error;
  const bool made = make_folder(out);
  if (const fs::directory_iterator entry(out, error); entry != fs::directory_iterator()) {
    fail<InputError>(out.native(), ": the folder is not empty: it holds ", entry->path().filename().native(),
                     "; empty it, or choose another --out");
  }
  require<InputError>(!error, out.native(), ": cannot list it: ", error.message());
  try {
    write_model(out, files.base, others, dtype, [&](const std::string& name) {
      require(!stop || !stop(), "merge: stopped, and nothing was written");
      return merged(files, name, files.base.dtype_in(dtype, name));
    });
  } catch (...) {
    for (const auto& [name, bytes] : others) fs::remove(out / name, error);
    fs::remove(out / further_templates, error);
    if (made) fs::remove(out, error);
    throw;
  }
}

}  // namespace pb::lm
