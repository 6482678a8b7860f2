#include <pullback/lm/text/folders.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/tokenizer/tokenizer_config.h>

#include <algorithm>
#include <charconv>
#include <set>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;
using namespace jinja;
using AddedToken = TokenizerConfig::AddedToken;

struct File {
  explicit File(fs::path file) : path(std::move(file)) {
    if (!is_there(path)) return;
    const std::string json = read_description(path);
    fields = naming(path.native(), [&] { return Value(parse_json(json).as_object()); });
  }

  /// Passes on the value of `key`, unless it is absent or null.
  template <class F>
  void with(std::string_view key, const F& read) const {
    if (const Value value = fields[key]; !value.is_absent())
      naming(text(path.native(), ": ", key), [&] { read(value); });
  }

  fs::path path;
  Value fields{Members()};
};

AddedToken read_token(const Value& entry) {
  const Value content = entry.is(Kind::object) ? entry["content"] : entry;
  require<InputError>(content.is(Kind::string), R"(a token must be a string or {"content": a string})");
  return {.content = content.as_string(),
          .normalized = entry["normalized"].truthy(),
          .lstrip = entry["lstrip"].truthy(),
          .rstrip = entry["rstrip"].truthy(),
          .single_word = entry["single_word"].truthy()};
}

AddedToken read_listed_token(const std::string& key, const Value& entry) {
  AddedToken token = read_token(entry);
  const char* end = key.data() + key.size();
  const auto [stop, error] = std::from_chars(key.data(), end, token.id.emplace());
  if (stop != end || error != std::errc()) fail<InputError>("the key ", excerpt(key), " is not an id");
  if (entry["normalized"].is_absent()) token.normalized = !entry["special"].truthy();
  token.overrides = true;
  return token;
}

}  // namespace

TokenizerConfig::TokenizerConfig(const fs::path& folder) : path(folder / "tokenizer_config.json") {
  const File config(path), map(folder / "special_tokens_map.json");
  settings = config.fields;
  // A folder with no added_tokens_decoder has the older layout, in which the map has the last word.
  const bool is_older = settings["added_tokens_decoder"].is_absent();
  const auto home_of = [&](const char* key) -> const File& {
    const auto has = [&](const File& file) { return !file.fields[key].is(Kind::undefined); };
    return has(map) && (is_older || !has(config)) ? map : config;
  };

  std::vector<AddedToken> special;
  const auto name = [&](const std::string& key, const Value& entry) {
    named.emplace_back(key, entry.is_absent() ? entry : Value(special.emplace_back(read_token(entry)).content));
  };
  for (const char* key : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}) {
    if (home_of(key).fields[key].is(Kind::none)) name(key, Value::none());
    home_of(key).with(key, [&](const Value& entry) { name(key, entry); });
  }
  for (const char* key : {"extra_special_tokens", "additional_special_tokens"}) {
    home_of(key).with(key, [&](const Value& tokens) {
      if (tokens.is(Kind::object)) {
        for (const auto& member : tokens.as_object()) name(member.first, member.second);
      } else {
        for (const Value& entry : tokens.as_list()) special.push_back(read_token(entry));
      }
    });
  }

  config.with("added_tokens_decoder", [&](const Value& tokens) {
    for (const auto& [key, entry] : tokens.as_object()) added.push_back(read_listed_token(key, entry));
  });
  if (is_older) {
    std::set<std::string_view> spellings;
    for (const AddedToken& token : special) spellings.insert(token.content);
    const File list(folder / "added_tokens.json");
    naming(list.path.native(), [&] {
      for (const auto& [content, id] : list.fields.as_object()) {
        added.push_back({content, id.as_integer(), !spellings.contains(content)});
      }
    });
  }
  std::ranges::sort(added, {}, &AddedToken::id);
  std::ranges::copy_if(special, std::back_inserter(added), [](const AddedToken& one) { return !one.content.empty(); });
}

std::optional<StoredTemplate> StoredTemplate::read(const fs::path& folder) {
  if (const fs::path file = folder / "chat_template.jinja"; is_there(file)) {
    StoredTemplate found{read_description(file), file};
    require<InputError>(!strip_left(found.source).empty(), found.name, ": the template is empty");
    std::error_code absent;
    for (const fs::path& further : fs::directory_iterator(folder / further_templates, absent)) {
      if (further.extension() == ".jinja") found.variants[further.stem()] = read_description(further);
    }
    return found;
  }
  return read_config(folder / "tokenizer_config.json");
}

std::optional<StoredTemplate> StoredTemplate::read_config(const fs::path& file) {
  const Value entry = File(file).fields["chat_template"];  // a string, or a list of {name, template}
  if (!entry.truthy()) return std::nullopt;
  const std::string name = file.string() + ": chat_template";
  return naming(name, [&]() -> StoredTemplate {
    if (!entry.is(Kind::list)) return {entry.as_string(), name};
    TemplateVariants all;
    for (const Value& named : entry.as_list()) {
      const std::string key = named["name"].str();  // which becomes the name of a file
      if (key.empty() || key.find_first_of({'/', '\0'}) != key.npos)
        fail<InputError>("a template is named ", excerpt(key));
      all[key] = named["template"].as_string();
    }
    const auto usual = all.extract("default");
    require<InputError>(!usual.empty(), "none of its templates is named \"default\"");
    return {usual.mapped(), name, std::move(all)};
  });
}

bool StoredTemplate::is_in(const fs::path& folder, std::string_view source) {
  try {
    const std::optional<StoredTemplate> own = read(folder);
    return own && own->source == source;
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace pb::lm
