#include <pullback/lm/text/folders.h>
#include <pullback/lm/text/json.h>
#include <pullback/lm/text/json_fields.h>
#include <pullback/lm/text/naming.h>
#include <pullback/lm/text/unicode.h>

#include <map>

namespace pb::lm {
namespace {

using jinja::Kind;
using Json = jinja::Value;

template <class T>
std::optional<T> read_as(const Json& value) {
  if constexpr (std::is_same_v<T, bool>) {
    if (value.is(Kind::boolean)) return value.truthy();
  } else if constexpr (std::is_same_v<T, Index>) {
    if (value.is(Kind::integer)) return value.as_integer();
  } else if constexpr (std::is_same_v<T, double>) {
    if (value.is(Kind::integer) || value.is(Kind::real)) return value.as_real();
  } else {
    if (value.is(Kind::string)) return value.as_string();
  }
  return std::nullopt;
}

template <class T>
constexpr const char* kind = std::is_same_v<T, bool>     ? "true or false"
                             : std::is_same_v<T, Index>  ? "a whole number"
                             : std::is_same_v<T, double> ? "a number"
                                                         : "a string";

Json as_json(bool value) { return Json::boolean(value); }
Json as_json(Index value) { return Json::integer(value); }
Json as_json(double value) { return Json::real(value); }
Json as_json(const std::string& value) { return Json(valid_utf8(value)); }
template <class T>
Json as_json(const std::vector<T>& values) {
  jinja::List items;
  for (const T& value : values) items.push_back(as_json(value));
  return Json(std::move(items));
}

}  // namespace

/// A map, since a shard index has a key for every tensor.
struct JsonFields::Tree : std::map<std::string, Json> {
  explicit Tree(const jinja::Members& members = {}) : map(members.begin(), members.end()) {}

  Json get(const std::string& key) const { return contains(key) ? at(key) : Json(); }
  Json whole() const { return Json(jinja::Members(begin(), end())); }
};

JsonFields::JsonFields() : tree_(std::make_shared<Tree>()) {}

JsonFields::JsonFields(std::string_view source, const std::string& origin) : place_(origin + ": ") {
  const Json all = naming(origin, [&] { return parse_json(source); });
  require<InputError>(all.is(Kind::object), place_, "expected a JSON object, got ", all.description());
  tree_ = std::make_shared<Tree>(all.as_object());
}

JsonFields JsonFields::read(const std::filesystem::path& file) { return {read_description(file), file.string()}; }

JsonFields JsonFields::read_if_there(const std::filesystem::path& file) {
  return is_there(file) ? read(file) : JsonFields("{}", file.string());
}

std::vector<std::string> JsonFields::keys() const {
  std::vector<std::string> all;
  all.reserve(tree_->size());
  for (const auto& [key, value] : *tree_) all.push_back(key);
  return all;
}

bool JsonFields::has(const std::string& key) const { return !tree_->get(key).is_absent(); }
bool JsonFields::has_string(const std::string& key) const { return tree_->get(key).is(Kind::string); }
bool JsonFields::has_object(const std::string& key) const { return tree_->get(key).is(Kind::object); }

bool JsonFields::is_set(const std::string& key) const {
  const Json value = tree_->get(key);
  return value.is(Kind::boolean) || value.is(Kind::list) || value.is(Kind::object) ? value.truthy() : has(key);
}

void JsonFields::expect(bool ok, const std::string& key, std::string_view reason) const {
  if (ok) return;
  constexpr std::size_t longest = 120;
  const std::string shown = has(key) ? dump_json(tree_->get(key)) : "missing";
  fail<InputError>(place_, key, " is ", valid_utf8(shown.substr(0, longest)), shown.size() > longest ? "..." : "",
                   ", but ", reason);
}

template <class T>
T JsonFields::get(const std::string& key, std::optional<T> fallback) const {
  const std::optional<T> value = has(key) ? read_as<T>(tree_->get(key)) : std::move(fallback);
  expect(value.has_value(), key, text("it must be ", kind<T>));
  return value.value_or(T{});
}

template <class T>
std::vector<T> JsonFields::list(const std::string& key) const {
  if (!has(key)) return {};
  const Json value = tree_->get(key);
  std::vector<T> items;
  for (const Json& item : value.is(Kind::list) ? value.as_list() : jinja::List{value}) {
    const std::optional<T> read = read_as<T>(item);
    expect(read.has_value(), key, text("it must be ", kind<T>, " or a list of them"));
    items.push_back(read.value_or(T{}));
  }
  return items;
}

bool JsonFields::flag(const std::string& key) const { return get<bool>(key, false); }
Index JsonFields::integer(const std::string& key, std::optional<Index> fallback) const { return get(key, fallback); }
double JsonFields::number(const std::string& key, std::optional<double> fallback) const { return get(key, fallback); }
std::string JsonFields::string(const std::string& key, std::optional<std::string> fallback) const {
  return get(key, std::move(fallback));
}
std::vector<Index> JsonFields::integers(const std::string& key) const { return list<Index>(key); }
std::vector<double> JsonFields::numbers(const std::string& key) const { return list<double>(key); }
std::vector<std::string> JsonFields::strings(const std::string& key) const { return list<std::string>(key); }

JsonFields JsonFields::object(const std::string& key) const {
  JsonFields inner;
  inner.place_ = text(place_, key, '.');
  if (!has(key)) return inner;
  expect(has_object(key), key, "it must be an object");
  inner.tree_ = std::make_shared<Tree>(tree_->at(key).as_object());
  return inner;
}

std::vector<JsonFields> JsonFields::objects(const std::string& key) const {
  if (!has(key)) return {};
  const Json value = tree_->get(key);
  std::vector<JsonFields> items;
  for (const Json& item : value.is(Kind::list) ? value.as_list() : jinja::List{value}) {
    expect(item.is(Kind::object), key, "it must be a list of objects");
    items.emplace_back().tree_ = std::make_shared<Tree>(item.as_object());
    items.back().place_ = text(place_, key, '.', items.size() - 1, '.');
  }
  return items;
}

JsonFields::Tree& JsonFields::own_tree() {
  const auto copy = std::make_shared<Tree>(*tree_);
  tree_ = copy;
  return *copy;
}

void JsonFields::set(const std::string& key, const Value& value) {
  own_tree()[key] = std::visit([](const auto& held) { return as_json(held); }, value);
}

void JsonFields::set_object(const std::string& key, const JsonFields& inner) { own_tree()[key] = inner.tree_->whole(); }

void JsonFields::set_objects(const std::string& key, const std::vector<JsonFields>& items) {
  jinja::List all;
  for (const JsonFields& item : items) all.push_back(item.tree_->whole());
  own_tree()[key] = Json(std::move(all));
}

void JsonFields::erase(const std::string& key) { own_tree().erase(key); }

std::string JsonFields::dump() const { return dump_json(tree_->whole(), 2) + '\n'; }

}  // namespace pb::lm
