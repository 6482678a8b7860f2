// JSON text to values and back: one parser, one set of limits, and what to say when it is malformed.
#pragma once

#include <pullback/lm/text/value.h>

#include <filesystem>
#include <optional>
#include <string>

namespace pb::lm {

/// As `read_text`, for a configuration, an index, a tokenizer or a template. A pipe, a device or a file far larger than
/// any of these is refused before it is read.
std::string read_description(const std::filesystem::path& file);

/// Objects keep the order of their keys. Bad text is an `InputError` that gives the place and the cause.
jinja::Value parse_json(std::string_view json);
/// Parses the object or the list that `rest` starts with, and removes it.
jinja::Value take_json(std::string_view& rest);
/// Keeps nothing, so `json` may be larger than a value: an `InputError` unless it is one object within the limits.
void check_json_object(std::string_view json);

/// As `object[name]` for a `name` in lower case, but a key in another case stands in for a missing or null one.
jinja::Value in_any_case(const jinja::Value& object, std::string_view name);

/// Python's `json.dumps` with `ensure_ascii=False`.
std::string dump_json(const jinja::Value& value, std::optional<std::size_t> indent = {});

/// Makes a value of its parts, in the order in which JSON writes them.
class ValueBuilder {
 public:
  /// Starts a list or an object.
  void open();
  void key(std::string name) { open_.back().members.emplace_back(std::move(name), jinja::Value()); }
  void add(jinja::Value value);
  void close(bool is_object);
  /// The last whole value.
  const jinja::Value& result() const { return result_; }

 private:
  struct Open {
    jinja::List items;
    jinja::Members members;
  };

  std::vector<Open> open_;
  std::size_t count_ = 0;
  jinja::Value result_;
};

}  // namespace pb::lm
