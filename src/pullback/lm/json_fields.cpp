#include <pullback/lm/folders.h>
#include <pullback/lm/json_fields.h>
#include <pullback/lm/json_text.h>
#include <pullback/lm/naming.h>

#include <nlohmann/json.hpp>

namespace pb::lm {
namespace {

using nlohmann::json;

bool holds(const json& value, bool /*tag*/) { return value.is_boolean(); }
bool holds(const json& value, double /*tag*/) { return value.is_number(); }
bool holds(const json& value, const std::string& /*tag*/) { return value.is_string(); }
bool holds(const json& value, Index /*tag*/) {
  return value.is_number_integer() && (!value.is_number_unsigned() || value.get<Index>() >= 0);
}

template <class T>
constexpr const char* kind = std::is_same_v<T, bool>     ? "true or false"
                             : std::is_same_v<T, Index>  ? "a whole number"
                             : std::is_same_v<T, double> ? "a number"
                                                         : "a string";

}  // namespace

struct JsonFields::Tree {
  json root;

  const json& operator[](const std::string& key) const {
    static const json absent;
    const auto found = root.find(key);
    return found == root.end() ? absent : *found;
  }
};

JsonFields::JsonFields() : tree_(std::make_shared<Tree>(Tree{json::object()})) {}

JsonFields::JsonFields(std::string_view source, const std::string& origin) : place_(origin + ": ") {
  naming(origin, [&] { check_json_object(source); });
  tree_ = std::make_shared<Tree>(Tree{json::parse(source)});
}

JsonFields JsonFields::read(const std::filesystem::path& file) { return {read_description(file), file.string()}; }

JsonFields JsonFields::read_if_there(const std::filesystem::path& file) {
  return is_there(file) ? read(file) : JsonFields("{}", file.string());
}

std::vector<std::string> JsonFields::keys() const {
  std::vector<std::string> all;
  all.reserve(tree_->root.size());
  for (const auto& item : tree_->root.items()) all.push_back(item.key());
  return all;
}

bool JsonFields::has(const std::string& key) const { return !(*tree_)[key].is_null(); }

bool JsonFields::has_string(const std::string& key) const { return (*tree_)[key].is_string(); }

bool JsonFields::is_set(const std::string& key) const {
  const json& value = (*tree_)[key];
  return value.is_boolean() ? value.get<bool>() : !value.empty();
}

void JsonFields::expect(bool ok, const std::string& key, std::string_view reason) const {
  if (ok) return;
  constexpr std::size_t longest = 120;
  const std::string shown = has(key) ? (*tree_)[key].dump(-1, ' ', true) : "missing";
  fail<InputError>(place_, key, " is ", shown.substr(0, longest), shown.size() > longest ? "..." : "", ", but ",
                   reason);
}

template <class T>
T JsonFields::get(const std::string& key, std::optional<T> fallback) const {
  const json& value = (*tree_)[key];
  if (value.is_null() && fallback) return *fallback;
  expect(holds(value, T{}), key, text("it must be ", kind<T>));
  return value.get<T>();
}

template <class T>
std::vector<T> JsonFields::list(const std::string& key) const {
  const json& value = (*tree_)[key];
  std::vector<T> items;
  for (const json& item : value) {
    expect(!value.is_object() && holds(item, T{}), key, text("it must be ", kind<T>, " or a list of them"));
    items.push_back(item.get<T>());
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
std::vector<std::string> JsonFields::strings(const std::string& key) const { return list<std::string>(key); }

JsonFields JsonFields::object(const std::string& key) const {
  JsonFields inner;
  inner.place_ = text(place_, key, '.');
  if (!has(key)) return inner;
  expect((*tree_)[key].is_object(), key, "it must be an object");
  inner.tree_ = std::make_shared<Tree>(Tree{(*tree_)[key]});
  return inner;
}

void JsonFields::set(const std::string& key, const Value& value) {
  const auto changed = std::make_shared<Tree>(*tree_);
  std::visit([&](const auto& held) { changed->root[key] = held; }, value);
  tree_ = changed;
}

void JsonFields::erase(const std::string& key) {
  const auto changed = std::make_shared<Tree>(*tree_);
  changed->root.erase(key);
  tree_ = changed;
}

std::string JsonFields::dump() const { return tree_->root.dump(2, ' ', false, json::error_handler_t::replace) + '\n'; }

}  // namespace pb::lm
