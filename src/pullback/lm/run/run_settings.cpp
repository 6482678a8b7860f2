#include <pullback/io/file.h>
#include <pullback/lm/run/run_settings.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/unicode.h>

#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

namespace pb::lm {

using pb::to_string;  // so that `text` finds it for a `Quant`

namespace {

using Json = nlohmann::ordered_json;
using Bytes = std::vector<unsigned char>;

constexpr int settings_format = 1;

/// Calls `f(name, member, kept)` for each setting, which is `std::invoke(member, settings)`. A resumed run must not
/// change those that are `kept`.
template <class F>
void for_each_setting(const F& f) {
  using S = RunSettings;
  f("preset", &S::preset, true);
  f("layers", &S::layers, true);
  const std::vector<MixerFlag> flags = mixer_flags();
  for (std::size_t i = 0; i < flags.size(); ++i) {
    const auto add = [&]<class T>(const T& /*tag*/) {
      f(flags[i].name.c_str(), [i](auto& s) -> auto& { return std::get<T>(s.mixer_flags[i].value); }, true);
    };
    std::visit(add, flags[i].value);
  }
  f("steps", &S::steps, true);
  f("epochs", &S::epochs, true);
  f("batch", &S::batch, true);
  f("accumulate", &S::accumulate, true);
  f("seq-len", &S::seq_len, true);
  f("warmup", &S::warmup, true);
  f("lr", &S::lr, true);
  f("weight-decay", &S::weight_decay, true);
  f("clip", &S::clip, true);
  f("seed", &S::seed, true);
  f("dtype", &S::dtype, true);
  f("full", &S::full, true);
  f("quant", &S::quant, true);
  f("lora-rank", &S::lora_rank, true);
  f("lora-alpha", &S::lora_alpha, true);
  f("lora-dropout", &S::lora_dropout, true);
  f("lora-targets", &S::lora_targets, true);
  f("trainable-tokens", &S::trainable_tokens, true);
  f("model", &S::model, false);
  f("model-name", &S::model_name, false);
  f("date", &S::date, false);
  f("columns", &S::columns, false);
  f("adapter", &S::adapter, false);
  f("chat-template", &S::chat_template, false);
  f("pack", &S::pack, false);
  f("data", &S::data, false);
  f("val", &S::val, false);
  f("tokenizer", &S::tokenizer, false);
  f("save-every", &S::save_every, false);
  f("val-every", &S::val_every, false);
  f("device", &S::device, false);
  f("recompute", &S::recompute, false);
  f("graph", &S::graph, false);
  f("fp8", &S::fp8, false);
  f("deterministic", &S::deterministic, false);
  f("ranks", &S::ranks, false);
  f("has-saved", &S::has_saved, false);
  f("reading", &S::reading, false);
  f("data-hash", &S::data_hash, false);
  f("val-hash", &S::val_hash, false);
  f("model-hash", &S::model_hash, false);
}

void for_each_path(RunSettings& s, const std::function<void(std::string&)>& f) {
  for (std::optional<std::string>* path : {&s.model, &s.adapter, &s.chat_template, &s.data, &s.val, &s.tokenizer}) {
    if (*path) f(**path);
  }
  std::ranges::for_each(s.more_data, f);
}

/// With links followed, so that ".." means the same to the system and in the text of a path.
std::filesystem::path real_parent(const std::filesystem::path& path) {
  std::error_code error;
  const std::filesystem::path parent = std::filesystem::absolute(path).parent_path();
  const std::filesystem::path real = std::filesystem::weakly_canonical(parent, error);
  return error ? parent : real;
}

std::vector<std::string> split_names(const std::optional<std::string>& names) {
  const std::string list = names.value_or("");
  std::vector<std::string> all;
  for (std::size_t start = 0; start < list.size();) {
    const std::size_t end = std::min(list.find_first_of(", ", start), list.size());
    if (end > start) all.push_back(list.substr(start, end - start));
    start = end + 1;
  }
  return all;
}

template <class T>
bool has_type(const Json& value) {
  if (std::is_same_v<T, bool>) return value.is_boolean();
  if (std::is_integral_v<T>) return value.is_number_integer();
  return std::is_floating_point_v<T> ? value.is_number() : value.is_string();
}

/// A path may be in another encoding, which JSON can hold only as a list of bytes.
Json encode(const std::string& value) {
  return valid_utf8(value) == value ? Json(value) : Json(Bytes(value.begin(), value.end()));
}

std::string decode(const Json& value, const char* name) {
  if (value.is_string()) return value.get<std::string>();
  require<InputError>(value.is_array() && std::ranges::all_of(value, &Json::is_number_unsigned), name,
                      " has the wrong type: ", value.dump());
  const auto bytes = value.get<Bytes>();
  return {bytes.begin(), bytes.end()};
}

template <class T>
void require_at_least(const char* name, const std::optional<T>& value, std::type_identity_t<T> least) {
  if (!value) return;
  require<InputError>(*value >= least, name, " must be at least ", least, ", got ", *value);
  require<InputError>(*value <= INT32_MAX, name, " must be at most ", INT32_MAX, ", got ", *value);
}

}  // namespace

std::optional<double> RunSettings::val_fraction() const {
  if (!val) return std::nullopt;
  double share = 0;
  const auto [end, error] = std::from_chars(val->data(), val->data() + val->size(), share);
  if (error != std::errc() || end != val->data() + val->size()) return std::nullopt;
  require<InputError>(share >= 0 && share < 1, "--val must be a file, or a fraction from 0 up to 1; got ", share);
  return share;
}

std::set<std::string> RunSettings::lora_target_names() const {
  const std::vector<std::string> names = split_names(lora_targets);
  return {names.begin(), names.end()};
}

void RunSettings::inherit(const RunSettings& saved) {
  // The same list may be spelt another way.
  if (split_names(layers) == split_names(saved.layers)) layers = saved.layers;
  if (lora_target_names() == saved.lora_target_names()) lora_targets = saved.lora_targets;
  if (!data) more_data = saved.more_data;
  const bool lowers_lr = lr && lr < saved.lr;
  std::string differences;
  const auto refuse = [&](const char* name, const auto& old, const auto& value) {
    differences += text("\n  --", name, " was ", old ? text(*old) : "not given", ", and is now ", value);
  };
  if (val && val_fraction() != saved.val_fraction()) refuse("val", saved.val, *val);  // only a file may move
  for_each_setting([&](const char* name, auto member, bool kept) {
    auto& value = std::invoke(member, *this);
    const auto& old = std::invoke(member, saved);
    if (!value) value = old;
    if (kept && value && value != old && !(lowers_lr && name == std::string_view("lr"))) refuse(name, old, *value);
  });
  require<InputError>(differences.empty(),
                      "a run can only be resumed with the settings that it began with, or a lower --lr", differences);
}

void RunSettings::check() const {
  for (const MixerFlag& flag : mixer_flags) {
    if (const std::optional<double> value = flag.given()) flag.range.check("--" + flag.name, *value);
  }
  require_at_least("--steps", steps, 1);
  require_at_least("--batch", batch, 1);
  require_at_least("--accumulate", accumulate, 1);
  require_at_least("--seq-len", seq_len, 1);
  require_at_least("--warmup", warmup, 0);
  if (save_every != by_time) require_at_least("--save-every", save_every, 0);
  require_at_least("--val-every", val_every, 0);
  require_at_least("--weight-decay", weight_decay, 0);
  require_at_least("--clip", clip, 0);
  require_at_least("--lora-rank", lora_rank, 1);
  require_at_least("--lora-alpha", lora_alpha, 0);
  require_at_least("--lora-dropout", lora_dropout, 0);
  require<InputError>(lora_alpha != 0.0, "--lora-alpha must be above 0");
  require<InputError>(lora_dropout.value_or(0) < 1, "--lora-dropout must be below 1, got ", lora_dropout.value_or(0));
  require_at_least("--epochs", epochs, 0);
  require<InputError>(epochs != 0.0, "--epochs must be above 0");
  require<InputError>(!lr || (std::isfinite(*lr) && *lr >= 0), "--lr must be finite and at least 0, got ",
                      lr.value_or(0));
}

void RunSettings::check_against(const Communicator& world) const {
  const auto compare = [&](const std::string& name, const auto& value) {
    const std::string own = value ? text(*value) : "not given", first = world.broadcast(own);
    require<InputError>(own == first, name, " is ", own, ", but on rank 0 it is ", first);
  };
  compare("the fingerprint of --data", data_hash);
  compare("the fingerprint of --val", val_hash);
  compare("the fingerprint of --model and --adapter", model_hash);
  compare("--save-every", save_every);
  compare("--val-every", val_every);
  compare("--device", device);
  compare("--fp8", fp8);
  for_each_setting([&](const char* name, auto member, bool kept) {
    if (kept) compare(text("--", name), std::invoke(member, *this));
  });
}

void RunSettings::save(const std::filesystem::path& file) const {
  Json json{{"format", settings_format}};
  for_each_setting([&](const char* name, auto member, bool /*kept*/) {
    if (const auto& value = std::invoke(member, *this)) {
      using T = std::remove_cvref_t<decltype(*value)>;
      if constexpr (NamedEnum<T>) {
        json[name] = to_string(*value);
      } else if constexpr (std::is_same_v<T, std::string>) {
        json[name] = encode(*value);
      } else {
        json[name] = *value;
      }
    }
  });
  if (save_every == by_time) json.erase("save-every");
  for (const std::string& path : more_data) json["more-data"].push_back(encode(path));
  write_file(file, json.dump(2) + '\n');
}

void RunSettings::save_without_absolute_paths(const std::filesystem::path& file) const {
  RunSettings portable = *this;
  for_each_path(portable, [&](std::string& path) {
    if (!path.starts_with('/')) return;
    const std::filesystem::path real = real_parent(path) / std::filesystem::path(path).filename();
    path = "./" + real.lexically_relative(real_parent(file)).string();
  });
  portable.save(file);
}

RunSettings RunSettings::load(const std::filesystem::path& file) {
  const std::string contents = read_file(file);
  RunSettings settings;
  try {
    check_json_object(contents);
    const Json json = Json::parse(contents);
    require<InputError>(json.contains("format"), "format is missing");
    require<InputError>(json["format"] == settings_format, "format is ", json["format"].dump(),
                        ", and this version of pullback reads format ", settings_format);
    for_each_setting([&](const char* name, auto member, bool /*kept*/) {
      auto& value = std::invoke(member, settings);
      using T = std::remove_cvref_t<decltype(*value)>;
      if (!json.contains(name)) return;
      if constexpr (std::is_same_v<T, std::string>) {
        value = decode(json[name], name);
        return;
      }
      require<InputError>(has_type<T>(json[name]), name, " has the wrong type: ", json[name].dump());
      if constexpr (NamedEnum<T>) {
        value = parse_enum<T>(json[name].template get<std::string>(), name);
      } else {
        value = json[name].template get<T>();
      }
    });
    for (const Json& path : json.value("more-data", Json())) settings.more_data.push_back(decode(path, "more-data"));
    for_each_path(settings, [&](std::string& path) {
      if (path.starts_with("./")) path = (real_parent(file) / path).lexically_normal().string();
    });
    require<InputError>(settings.data_hash.has_value(), "data-hash is missing");
    settings.check();
  } catch (const std::exception& error) {
    fail<InputError>(file.string(), ": cannot read the settings: ", error.what());
  }
  return settings;
}

}  // namespace pb::lm
