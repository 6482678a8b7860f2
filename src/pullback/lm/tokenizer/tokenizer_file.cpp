// Reads tokenizer.json. A definition is that file on one line, with "bos_token" and "eos_token" added.
#include <pullback/lm/text/folders.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/tokenizer/bpe_tokenizer.h>
#include <pullback/lm/tokenizer/tokenizer_config.h>

#include <cctype>
#include <nlohmann/json.hpp>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr Token most_tokens = 1 << 22;
constexpr std::size_t most_stages = 32;
constexpr const char* gpt2_split = R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

/// `naming`, which also turns nlohmann's errors into ours.
template <class F>
auto within(std::string_view place, const F& read) {
  try {
    return naming(place, read);
  } catch (const Json::exception& error) {
    const std::string_view what = error.what();
    fail<InputError>(place, ": ", valid_utf8(what.substr(what.find("] ") + 2, 300)));
  }
}

Json parse_object(std::string_view source) {
  check_json_object(source);
  return Json::parse(source);
}

Json read_object(const fs::path& file) {
  const std::string source = read_description(file);
  return within(file.string(), [&] { return parse_object(source); });
}

/// Null if it is absent.
const Json& field(const Json& object, const char* key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

const Json& list(const Json& object, const char* key) {
  const Json& value = field(object, key);
  require<InputError>(value.is_array(), key, " must be a list, got ", value.type_name());
  return value;
}

bool flag(const Json& object, const char* key, bool otherwise = false) {
  const Json& value = field(object, key);
  require<InputError>(value.is_null() || value.is_boolean(), key, " must be true or false, got ", value.type_name());
  return value.is_null() ? otherwise : value.get<bool>();
}

std::string shown(const Json& value) { return valid_utf8(value.dump().substr(0, 80)); }

[[noreturn]] void refuse(std::string_view key, const Json& value) {
  fail<InputError>(key, ' ', shown(value), " is not supported");
}

void refuse_if_set(const Json& object, std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    const Json& value = field(object, key);
    if (!value.is_null() && value != false && value != 0 && value != "") refuse(key, value);
  }
}

Token as_token(const Json& id) {
  if (!id.is_number_integer() || id.get<std::uint64_t>() >= most_tokens) {
    fail<InputError>("an id must be a whole number from 0 to ", most_tokens - 1, ", got ", shown(id));
  }
  return id.get<Token>();
}

/// The stages of a component, with each "Sequence" opened.
void gather(const Json& component, const char* members, std::vector<const Json*>& stages) {
  if (field(component, "type") == "Sequence") {
    for (const Json& member : list(component, members)) gather(member, members, stages);
  } else if (!component.is_null()) {
    stages.push_back(&component);
  }
}

/// A vocabulary writes a printable byte as the character of that number, and the other 68 from U+0100 onwards.
std::optional<std::string> symbols_to_bytes(std::string_view symbols) {
  static const auto byte_of = [] {
    std::array<int, 256 + 68> table{};
    table.fill(-1);
    for (int byte = 0, next = 256; byte < 256; ++byte) {
      table[(byte > 32 && byte < 127) || (byte > 160 && byte != 173) ? byte : next++] = byte;
    }
    return table;
  }();
  std::string bytes;
  while (!symbols.empty()) {
    const Utf8Char c = first_char(symbols);
    if (c.code >= byte_of.size() || byte_of[c.code] < 0) return std::nullopt;
    bytes += static_cast<char>(byte_of[c.code]);
    symbols.remove_prefix(c.bytes);
  }
  return bytes;
}

/// The token of `byte_fallback` for a byte, as in <0xE6>.
std::string byte_name(std::size_t byte) {
  constexpr std::string_view digits = "0123456789ABCDEF";
  return text("<0x", digits[byte / 16], digits[byte % 16], '>');
}

/// What a Replace stage writes, and for what. It may not lengthen a text, which several in a row would do without
/// bound.
Normalizer read_replace(const Json& stage) {
  const Json& pattern = field(stage.at("pattern"), "String");
  if (!pattern.is_string() || pattern == "") refuse("Replace's pattern", stage.at("pattern"));
  Normalizer replace{Normalizer::Kind::replace, stage.at("content").get<std::string>(), pattern.get<std::string>()};
  if (jinja::count_chars(replace.content) > jinja::count_chars(replace.pattern)) {
    refuse("Replace's longer content", stage.at("content"));
  }
  return replace;
}

/// A regular expression whose matches and gaps are the pieces of a Split stage.
std::string read_split(const Json& stage) {
  refuse_if_set(stage, {"invert"});
  const Json &behavior = stage.at("behavior"), &pattern = stage.at("pattern");
  if (behavior == "MergedWithPrevious" && field(pattern, "String") == " ") return "[^ ]+ ?| ";
  if (behavior != "Isolated") refuse("Split's behavior", behavior);
  if (!field(pattern, "Regex").is_string()) refuse("Split's pattern", pattern);
  return pattern["Regex"].get<std::string>();
}

/// Older files have `add_prefix_space` in place of `prepend_scheme`.
Metaspace read_metaspace(const Json& stage) {
  const auto replacement = stage.at("replacement").get<std::string>();
  if (jinja::count_chars(replacement) != 1) refuse("Metaspace's replacement", replacement);
  const Json& scheme = field(stage, "prepend_scheme");
  if (scheme == "never" || !flag(stage, "add_prefix_space", true)) return {replacement, Metaspace::Prepend::never};
  if (scheme == "first") return {replacement, Metaspace::Prepend::first};
  if (!scheme.is_null() && scheme != "always") refuse("Metaspace's prepend_scheme", scheme);
  return {replacement, Metaspace::Prepend::always};
}

class Reader {
 public:
  explicit Reader(const Json& file) {
    within("model", [&] { read_model(file.at("model")); });
    read_stages(file, "normalizer", "normalizers", &Reader::read_normalizer);
    read_stages(file, "pre_tokenizer", "pretokenizers", &Reader::read_pre_tokenizer);
    require<InputError>(byte_level_ || byte_fallback_,
                        "pre_tokenizer: it has no ByteLevel stage, and the model no byte_fallback; one is needed");
    within("added_tokens", [&] {
      for (const Json& token : field(file, "added_tokens")) read_added_token(token);
    });
    read_stages(file, "post_processor", "processors", &Reader::read_post_processor);
    read_stages(file, "decoder", "decoders", &Reader::read_decoder);
    for (std::size_t byte = 0; byte_fallback_ && byte < 256; ++byte) {
      if (const auto token = parts_.steps.bytes[byte]) parts_.spellings[*token] = static_cast<char>(byte);
    }
    if (const Json& start = field(file, "bos_token"); !start.is_null()) {
      parts_.start = within("bos_token", [&] { return known_token(start); });
    }
    parts_.end = within("eos_token", [&] { return known_token(file.at("eos_token")); });
    parts_.definition = file.dump();
  }

  /// Whether a text gets a space before it.
  bool adds_prefix_space() const {
    const BpeSteps& steps = parts_.steps;
    return std::ranges::count(steps.normalizers, Normalizer::Kind::prepend, &Normalizer::kind) > 0 ||
           (steps.metaspace && steps.metaspace->prepend != Metaspace::Prepend::never);
  }

  std::shared_ptr<const Tokenizer> finish() { return std::make_shared<BpeTokenizer>(std::move(parts_)); }

 private:
  void read_stages(const Json& file, const char* name, const char* members, void (Reader::*read)(const Json&)) {
    within(name, [&] {
      std::vector<const Json*> stages;
      gather(field(file, name), members, stages);
      require<InputError>(stages.size() <= most_stages, "it has more than ", most_stages, " stages");
      for (const Json* stage : stages) (this->*read)(*stage);
    });
  }

  /// `name` is as the file writes it, and `bytes` what it stands for.
  void define(Token token, const std::string& name, const std::string& bytes) {
    if (token >= std::ssize(parts_.spellings)) parts_.spellings.resize(token + 1);
    const auto [entry, is_new] = ids_.emplace(name, token);
    if (entry->second != token) fail<InputError>(shown(name), " has two ids, ", entry->second, " and ", token);
    if (!is_new) return;  // an added token that the vocabulary has too
    if (!parts_.spellings[token].empty()) {
      fail<InputError>(shown(name), " has the id ", token, ", which another token has too");
    }
    parts_.spellings[token] = bytes;
  }

  Token id_of(const std::string& name) const {
    const auto found = ids_.find(name);
    if (found == ids_.end()) fail<InputError>(shown(name), " is not in the vocabulary");
    return found->second;
  }

  /// From its name or its id.
  Token known_token(const Json& token) const {
    if (token.is_string()) return id_of(token.get<std::string>());
    const Token id = as_token(token);
    require<InputError>(id < std::ssize(parts_.spellings), "the id ", id, " is not in the vocabulary");
    return id;
  }

  void read_model(const Json& model) {
    if (const Json& type = field(model, "type"); !type.is_null() && type != "BPE") refuse("the type", type);
    refuse_if_set(model, {"dropout", "continuing_subword_prefix", "end_of_word_suffix"});
    const Json& vocabulary = field(model, "vocab");
    require<InputError>(vocabulary.is_object() && !vocabulary.empty(), "vocab must map tokens to their ids");
    const bool ignore_merges = flag(model, "ignore_merges");
    byte_fallback_ = flag(model, "byte_fallback");
    BpeSteps& steps = parts_.steps;
    for (const auto& [name, id] : vocabulary.get_ref<const Json::object_t&>()) {
      const Token token = as_token(id);
      const std::optional<std::string> bytes = byte_fallback_ ? name : symbols_to_bytes(name);
      define(token, name, bytes.value_or(name));
      if (bytes && ignore_merges) steps.whole_pieces.emplace(*bytes, token);
      if (byte_fallback_) {
        if (jinja::count_chars(name) == 1) steps.characters.emplace(first_char(name).code, token);
      } else if (bytes && bytes->size() == 1) {
        steps.bytes[static_cast<unsigned char>(bytes->front())] = token;
      }
    }
    if (byte_fallback_) {
      find_fallback_bytes();
    } else if (std::ranges::count(steps.bytes, std::optional<Token>()) > 0) {
      refuse_if_set(model, {"unk_token"});
    }
    const Json& merges = list(model, "merges");
    within("merges", [&] {
      for (const Json& merge : merges) read_merge(merge);
    });
  }

  /// No character is then unknown. An ASCII one that is a token needs no byte, and Gemma's tab has none.
  void find_fallback_bytes() {
    for (char32_t byte = 0; byte < 256; ++byte) {
      const auto found = ids_.find(byte_name(byte));
      if (found != ids_.end()) parts_.steps.bytes[byte] = found->second;
      require<InputError>(found != ids_.end() || (byte < 0x80 && parts_.steps.characters.contains(byte)),
                          "byte_fallback is set, but the vocabulary lacks ", byte_name(byte));
    }
  }

  void read_merge(const Json& merge) {
    if (merge.is_string() && merge.get_ref<const std::string&>().starts_with("#version")) return;  // from merges.txt
    std::string left, right;
    if (merge.is_array() && merge.size() == 2) {
      merge[0].get_to(left);
      merge[1].get_to(right);
    } else if (const auto* both = merge.get_ptr<const std::string*>(); both && std::ranges::count(*both, ' ') == 1) {
      left = both->substr(0, both->find(' '));
      right = both->substr(left.size() + 1);
    }
    if (left.empty() || right.empty()) fail<InputError>(R"(expected "a b" or ["a", "b"], got )", shown(merge));
    parts_.steps.merges.add(id_of(left), id_of(right), id_of(left + right));
  }

  void read_normalizer(const Json& stage) {
    const Json& type = stage.at("type");
    std::vector<Normalizer>& normalizers = parts_.steps.normalizers;
    if (type == "NFC") {
      normalizers.push_back({Normalizer::Kind::nfc});
    } else if (type == "Prepend") {
      normalizers.push_back({Normalizer::Kind::prepend, stage.at("prepend").get<std::string>()});
    } else if (type == "Replace") {
      normalizers.push_back(read_replace(stage));
    } else {
      refuse("the type", type);
    }
  }

  void read_pre_tokenizer(const Json& stage) {
    const Json& type = stage.at("type");
    if (byte_level_) refuse("after ByteLevel, the type", type);
    std::vector<Pattern>& splits = parts_.steps.splits;
    if (type == "Split") {
      splits.emplace_back(read_split(stage));
    } else if (type == "Metaspace" && byte_fallback_) {
      if (!splits.empty() || parts_.steps.metaspace) refuse("after another stage, the type", type);
      std::string mark = parts_.steps.metaspace.emplace(read_metaspace(stage)).replacement;
      if (std::ispunct(static_cast<unsigned char>(mark[0])) != 0) mark.insert(0, "\\");
      if (flag(stage, "split", true)) splits.emplace_back(text(mark, "[^", mark, "]*"));
    } else if (type == "Digits") {
      splits.emplace_back(flag(stage, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "ByteLevel") {
      if (byte_fallback_) refuse("with byte_fallback, the type", type);
      refuse_if_set(stage, {"add_prefix_space"});
      if (flag(stage, "use_regex", true)) splits.emplace_back(gpt2_split);
      byte_level_ = true;
    } else {
      refuse("the type", type);
    }
  }

  void read_added_token(const Json& added) {
    const auto content = added.at("content").get<std::string>();
    require<InputError>(!content.empty(), "a token's content is empty");
    within(shown(content), [&] { refuse_if_set(added, {"single_word"}); });
    // Hugging Face's library passes over the id in the file, and gives a new token the next one.
    const auto next = static_cast<Token>(parts_.spellings.size());
    const Token token =
        as_token(added.contains("id") ? added["id"] : Json(ids_.contains(content) ? id_of(content) : next));
    require<InputError>(token <= next, shown(content), " has the id ", token, ", but the next free one is ", next);
    define(token, content, content);
    BpeSteps& steps = parts_.steps;
    const AddedTokens::Entry entry{token, flag(added, "lstrip"), flag(added, "rstrip")};
    if (!flag(added, "normalized")) return steps.added.add(content, entry);
    const std::string normal = steps.normalized(content);
    require<InputError>(!normal.empty(), shown(content), " is empty once it is normalized");
    if (byte_fallback_) parts_.spellings[token] = normal;  // with any space that it has taken from the text
    steps.added_after_normalizers.add(normal, entry);
  }

  void read_post_processor(const Json& stage) {
    if (stage.at("type") == "ByteLevel") return;  // it only adjusts offsets
    if (stage.at("type") != "TemplateProcessing") refuse("the type", stage.at("type"));
    require<InputError>(!std::exchange(templated_, true), "a second TemplateProcessing is not supported");
    BpeSteps& steps = parts_.steps;
    int texts = 0;
    for (const Json& item : list(stage, "single")) {
      if (item.contains("Sequence")) {
        ++texts;
        continue;
      }
      const Json& special = stage.at("special_tokens").at(item.at("SpecialToken").at("id").get<std::string>());
      for (const Json& id : list(special, "ids")) (texts == 0 ? steps.before : steps.after).push_back(known_token(id));
    }
    require<InputError>(texts == 1, "single must hold one Sequence, got ", texts);
  }

  /// Each token is decoded here, once. What is left for `decode` is to strip the start of the text.
  void read_decoder(const Json& stage) {
    using Strip = BpeTokenizer::Strip;
    const Json& type = stage.at("type");
    if (type == (byte_level_ ? "ByteLevel" : "ByteFallback")) return;
    if (byte_level_) refuse("with ByteLevel, the type", type);
    const auto respell = [&](std::string_view from, std::string_view to) {
      for (std::string& spelling : parts_.spellings) spelling = replaced(spelling, from, to);
    };
    if (type == "Fuse") {
      fused_ = true;
    } else if (type == "Replace" && !fused_) {
      const Normalizer replace = read_replace(stage);
      respell(replace.pattern, replace.content);
    } else if (type == "Metaspace" && !fused_) {
      const Metaspace metaspace = read_metaspace(stage);
      respell(metaspace.replacement, " ");
      if (metaspace.prepend != Metaspace::Prepend::never) parts_.strip = Strip::spaces_of_first_token;
    } else if (type == "Strip" && fused_ && parts_.strip == Strip::nothing && stage.at("content") == " " &&
               stage.at("start") == 1 && stage.at("stop") == 0) {
      parts_.strip = Strip::one_space;
    } else {
      refuse("in this place, the stage", stage);
    }
  }

  BpeTokenizer::Parts parts_;
  std::unordered_map<std::string, Token> ids_;
  bool byte_level_ = false, byte_fallback_ = false, templated_ = false, fused_ = false;
};

/// The name or the id of `key`, "bos_token" or "eos_token"; null if there is none. Older folders, such as GPT-2's,
/// have only the id, in config.json.
Json special_token(const fs::path& folder, const TokenizerConfig& config, const char* key) {
  for (const auto& [name, spelling] : config.named) {
    if (name == key) return spelling.is_absent() ? Json() : Json(spelling.as_string());
  }
  if (!is_there(folder / "config.json")) return {};
  const Json id = field(read_object(folder / "config.json"), text(key, "_id").c_str());
  return id.is_array() && !id.empty() ? id[0] : id;
}

/// transformers also adds the tokens that only the other files mention.
void add_configured_tokens(const TokenizerConfig& config, Json& file) {
  Json& added = file["added_tokens"];
  std::map<Json, std::size_t> places;
  for (std::size_t i = 0; i < added.size(); ++i) places.emplace(field(added[i], "content"), i);
  for (const TokenizerConfig::AddedToken& token : config.added) {
    // A BOS or an EOS that the model never saw is a slip, and is left to be reported.
    const bool is_end = file["bos_token"] == token.content || file["eos_token"] == token.content;
    if (is_end && !token.id && !field(field(file, "model"), "vocab").contains(token.content)) continue;
    const auto [place, is_new] = places.emplace(token.content, added.size());
    if (!is_new && !token.overrides) continue;
    if (token.single_word) fail<InputError>(shown(token.content), ": single_word true is not supported");
    Json& entry = added[place->second];
    entry["content"] = token.content;
    entry["normalized"] = token.normalized;
    for (const auto& [key, is_set] : {std::pair{"lstrip", token.lstrip}, {"rstrip", token.rstrip}}) {
      if (is_set || entry.contains(key)) entry[key] = is_set;
    }
    if (is_new && token.id) entry["id"] = *token.id;
  }
}

}  // namespace

std::shared_ptr<const Tokenizer> load_tokenizer(const fs::path& folder) {
  const fs::path path = folder / "tokenizer.json";
  std::error_code ignored;
  require<InputError>(!fs::is_regular_file(folder, ignored), folder.string(),
                      ": expected the folder that holds tokenizer.json, got a file");
  for (const char* older : {"tokenizer.model", "vocab.json"}) {
    require<InputError>(is_there(path) || !is_there(folder / older), folder.string(), ": the folder holds ", older,
                        " but no tokenizer.json; transformers writes one with "
                        "`AutoTokenizer.from_pretrained(DIR).save_pretrained(DIR)`");
  }
  Json file = read_object(path);
  if (!file["added_tokens"].is_null()) within(path.native(), [&] { list(file, "added_tokens"); });
  const TokenizerConfig config(folder);
  for (const char* key : {"bos_token", "eos_token"}) file[key] = special_token(folder, config, key);
  within(config.path.native(), [&] {
    require<InputError>(!file["eos_token"].is_null(),
                        R"(no eos_token is named; add one, as in {"eos_token": "<|endoftext|>"})");
    if (config.settings["split_special_tokens"].truthy()) refuse("split_special_tokens", true);
    add_configured_tokens(config, file);
  });
  Reader reader = within(path.string(), [&] { return Reader(file); });
  require<InputError>(!config.settings["add_prefix_space"].truthy() || reader.adds_prefix_space(), config.path.native(),
                      ": add_prefix_space is true, but tokenizer.json adds no space");
  return reader.finish();
}

std::shared_ptr<const Tokenizer> parse_tokenizer(std::string_view definition) {
  if (definition.starts_with('{')) {
    return within("the tokenizer", [&] { return Reader(parse_object(definition)).finish(); });
  }
  auto bytes = std::make_shared<ByteTokenizer>();
  require<InputError>(definition == bytes->definition(), "the tokenizer \"", definition.substr(0, 40), "\" is unknown");
  return bytes;
}

}  // namespace pb::lm
