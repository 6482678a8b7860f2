// Reads tokenizer.json. A definition is that file on one line, with "bos_token" and "eos_token" added.
#include <pullback/lm/text/folders.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/unicode.h>
#include <pullback/lm/tokenizer/bpe_tokenizer.h>
#include <pullback/lm/tokenizer/nfc.h>
#include <pullback/lm/tokenizer/tokenizer_config.h>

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

class Reader {
 public:
  explicit Reader(const Json& file) {
    within("model", [&] { read_model(file.at("model")); });
    read_stages(file, "normalizer", "normalizers", &Reader::read_normalizer);
    read_stages(file, "pre_tokenizer", "pretokenizers", &Reader::read_pre_tokenizer);
    require<InputError>(byte_level_, "pre_tokenizer: it has no ByteLevel stage, and only byte-level BPE is supported");
    within("added_tokens", [&] {
      for (const Json& token : field(file, "added_tokens")) read_added_token(token);
    });
    read_stages(file, "post_processor", "processors", &Reader::read_post_processor);
    read_stages(file, "decoder", "decoders", &Reader::read_decoder);
    if (const Json& start = field(file, "bos_token"); !start.is_null()) {
      parts_.start = within("bos_token", [&] { return known_token(start); });
    }
    parts_.end = within("eos_token", [&] { return known_token(file.at("eos_token")); });
    parts_.definition = file.dump();
  }

  std::shared_ptr<const Tokenizer> finish() { return std::make_shared<BpeTokenizer>(std::move(parts_)); }

 private:
  void read_stages(const Json& file, const char* name, const char* members, void (Reader::*read)(const Json&)) {
    within(name, [&] {
      std::vector<const Json*> stages;
      gather(field(file, name), members, stages);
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
    refuse_if_set(model, {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"});
    const Json& vocabulary = field(model, "vocab");
    require<InputError>(vocabulary.is_object() && !vocabulary.empty(), "vocab must map tokens to their ids");
    const bool ignore_merges = flag(model, "ignore_merges");
    BpeSteps& steps = parts_.steps;
    for (const auto& [name, id] : vocabulary.get_ref<const Json::object_t&>()) {
      const Token token = as_token(id);
      const std::optional<std::string> bytes = symbols_to_bytes(name);
      define(token, name, bytes.value_or(name));
      if (bytes && bytes->size() == 1) steps.bytes[static_cast<unsigned char>(bytes->front())] = token;
      if (bytes && ignore_merges) steps.whole_pieces.emplace(*bytes, token);
    }
    if (std::ranges::count(steps.bytes, std::optional<Token>()) > 0) refuse_if_set(model, {"unk_token"});
    const Json& merges = list(model, "merges");
    within("merges", [&] {
      for (const Json& merge : merges) read_merge(merge);
    });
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
    if (stage.at("type") != "NFC") refuse("the type", stage.at("type"));
    parts_.steps.nfc = true;
  }

  void read_pre_tokenizer(const Json& stage) {
    const Json& type = stage.at("type");
    if (byte_level_) refuse("after ByteLevel, the type", type);
    std::vector<Pattern>& splits = parts_.steps.splits;
    if (type == "Split") {
      if (stage.at("behavior") != "Isolated") refuse("Split's behavior", stage.at("behavior"));
      refuse_if_set(stage, {"invert"});
      const Json& regex = field(stage.at("pattern"), "Regex");
      if (!regex.is_string()) refuse("Split's pattern", stage.at("pattern"));
      splits.emplace_back(regex.get<std::string>());
    } else if (type == "Digits") {
      splits.emplace_back(flag(stage, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)");
    } else if (type == "ByteLevel") {
      refuse_if_set(stage, {"add_prefix_space"});
      if (flag(stage, "use_regex", true)) splits.emplace_back(gpt2_split);
      byte_level_ = true;
    } else {
      refuse("the type", type);
    }
    require<InputError>(splits.size() <= most_stages, "it has more than ", most_stages, " stages");
  }

  void read_added_token(const Json& added) {
    const auto content = added.at("content").get<std::string>();
    require<InputError>(!content.empty(), "a token's content is empty");
    within(shown(content), [&] { refuse_if_set(added, {"lstrip", "rstrip", "single_word"}); });
    // Hugging Face's library passes over the id in the file, and gives a new token the next one.
    const auto next = static_cast<Token>(parts_.spellings.size());
    const Token token =
        as_token(added.contains("id") ? added["id"] : Json(ids_.contains(content) ? id_of(content) : next));
    require<InputError>(token <= next, shown(content), " has the id ", token, ", but the next free one is ", next);
    define(token, content, content);
    BpeSteps& steps = parts_.steps;
    if (flag(added, "normalized")) {
      steps.added_after_nfc.add(steps.nfc ? nfc(content) : content, token);
    } else {
      steps.added.add(content, token);
    }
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

  // NOLINTNEXTLINE(readability-convert-member-functions-to-static): `read_stages` takes a member.
  void read_decoder(const Json& stage) {
    if (stage.at("type") != "ByteLevel") refuse("the type", stage.at("type"));
  }

  BpeTokenizer::Parts parts_;
  std::unordered_map<std::string, Token> ids_;
  bool byte_level_ = false, templated_ = false;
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
    if (token.unsupported) fail<InputError>(shown(token.content), ": ", token.unsupported, " true is not supported");
    Json& entry = added[place->second];
    entry["content"] = token.content;
    entry["normalized"] = token.normalized;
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
    for (const char* key : {"add_prefix_space", "split_special_tokens"}) {
      if (config.settings[key].truthy()) refuse(key, true);
    }
    add_configured_tokens(config, file);
  });
  return within(path.string(), [&] { return Reader(file).finish(); });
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
