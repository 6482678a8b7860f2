#include <pullback/lm/model/config.h>
#include <pullback/lm/model/description_json.h>
#include <pullback/lm/model/settings.h>

#include <algorithm>

namespace pb::lm {
namespace {

constexpr const char* kind_key = "kind";

template <class Group>
JsonFields write_group(Group& group);
template <class Group>
void read_group(const JsonFields& fields, Group& group);

template <class T>
void write_setting(JsonFields& fields, const char* key, T& value) {
  if constexpr (is_a<T, std::optional>) {
    if (value) write_setting(fields, key, *value);
  } else if constexpr (std::is_enum_v<T>) {
    fields.set(key, pb::to_string(value));
  } else if constexpr (std::is_same_v<T, std::vector<LayerDescription>>) {
    std::vector<JsonFields> items(value.size());
    std::ranges::transform(value, items.begin(), write_group<typename T::value_type>);
    fields.set_objects(key, items);
  } else if constexpr (std::is_class_v<T> && !is_a<T, std::vector>) {
    fields.set_object(key, write_group(value));
  } else {
    fields.set(key, value);
  }
}

template <class Group>
JsonFields write_group(Group& group) {
  JsonFields fields;
  if constexpr (is_a<Group, std::variant>) fields.set(kind_key, kind_of(group));
  walk_settings(group, [&](const char* key, auto& member, auto... /*rest*/) { write_setting(fields, key, member); });
  return fields;
}

template <class T>
void read_setting(const JsonFields& fields, const char* key, T& value) {
  if constexpr (is_a<T, std::optional>) {
    read_setting(fields, key, *(value = typename T::value_type()));
  } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
    value = fields.strings(key);
  } else if constexpr (std::is_same_v<T, std::vector<double>>) {
    value = fields.numbers(key);
  } else if constexpr (std::is_enum_v<T>) {
    value = parse_enum<T>(fields.string(key), key);
  } else if constexpr (is_a<T, std::vector>) {
    for (const JsonFields& item : fields.objects(key)) read_group(item, value.emplace_back());
  } else if constexpr (std::is_class_v<T>) {
    read_group(fields.object(key), value);
  } else if constexpr (std::is_same_v<T, bool>) {
    value = fields.flag(key);
  } else if constexpr (std::is_same_v<T, Index>) {
    value = fields.integer(key);
  } else {
    value = fields.number(key);
  }
}

template <class Group>
void read_group(const JsonFields& fields, Group& group) {
  constexpr const char* unknown = "this version of pullback does not know it";
  std::vector<std::string> unread = fields.keys();
  if constexpr (is_a<Group, std::variant>) {
    for (const Group& kind : each_kind(group)) {
      if (kind_of(kind) == fields.string(kind_key)) group = kind;
    }
    fields.expect(kind_of(group) == fields.string(kind_key), kind_key, unknown);
    std::erase(unread, kind_key);
  }
  walk_settings(group, [&](const char* key, auto& member, auto... /*rest*/) {
    if (fields.has(key)) read_setting(fields, key, member);
    std::erase(unread, key);
  });
  for (const std::string& key : unread) fields.expect(false, key, unknown);
}

}  // namespace

JsonFields to_json(Description description) { return write_group(description); }

Description description_from(const JsonFields& fields) {
  Description description;
  if (fields.has("ffn")) {
    DecoderConfig config;
    read_group(fields, config);
    description = describe(config);
  } else {
    read_group(fields, description);
  }
  check(description);
  return description;
}

}  // namespace pb::lm
