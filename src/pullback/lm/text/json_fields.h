// Reading and editing the JSON files that describe models. Internal.
#pragma once

#include <pullback/core/dtype.h>

#include <filesystem>
#include <memory>
#include <optional>
#include <variant>
#include <vector>

namespace pb::lm {

/// A JSON object. A field that is null counts as absent. One of the wrong type, or absent with no fallback, is an
/// `InputError` that names the file and the key.
class JsonFields {
 public:
  using Value =
      std::variant<bool, Index, double, std::string, std::vector<std::string>, std::vector<Index>, std::vector<double>>;

  /// An object with no fields.
  JsonFields();
  /// `origin` opens the errors.
  JsonFields(std::string_view json, const std::string& origin);
  static JsonFields read(const std::filesystem::path& file);
  /// No fields, if there is no such file.
  static JsonFields read_if_there(const std::filesystem::path& file);

  std::vector<std::string> keys() const;
  bool has(const std::string& key) const;
  bool has_string(const std::string& key) const;
  bool has_object(const std::string& key) const;
  /// Present, and neither false nor an empty list or object.
  bool is_set(const std::string& key) const;

  bool flag(const std::string& key) const;  ///< False if it is absent.
  Index integer(const std::string& key, std::optional<Index> fallback = {}) const;
  double number(const std::string& key, std::optional<double> fallback = {}) const;
  std::string string(const std::string& key, std::optional<std::string> fallback = {}) const;
  /// These are empty if the field is absent. A lone value counts as a list of one.
  std::vector<Index> integers(const std::string& key) const;
  std::vector<double> numbers(const std::string& key) const;
  std::vector<std::string> strings(const std::string& key) const;
  JsonFields object(const std::string& key) const;
  std::vector<JsonFields> objects(const std::string& key) const;

  /// Unless `ok`, throws "FILE: KEY is VALUE, but " and `reason`.
  void expect(bool ok, const std::string& key, std::string_view reason) const;

  void set(const std::string& key, const Value& value);
  void set_object(const std::string& key, const JsonFields& inner);
  void set_objects(const std::string& key, const std::vector<JsonFields>& items);
  void erase(const std::string& key);
  std::string dump() const;

 private:
  struct Tree;
  /// Copies of this object share a tree until they change it.
  Tree& own_tree();
  template <class T>
  T get(const std::string& key, std::optional<T> fallback) const;
  template <class T>
  std::vector<T> list(const std::string& key) const;

  std::shared_ptr<const Tree> tree_;
  std::string place_;
};

}  // namespace pb::lm
