// The values of JSON and of templates, which behave as Python's do. Internal.
#pragma once

#include <pullback/core/error.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace pb::lm::jinja {

/// No value is deeper or larger than this, so that every walk over one is bounded.
inline constexpr int max_depth = 128;
inline constexpr std::size_t max_bytes = std::size_t{32} << 20, max_items = std::size_t{1} << 20;

/// Throws if a value of this size may not be built.
void check_size(std::size_t bytes, std::size_t items = 0);

class Value;
using List = std::vector<Value>;
using Members = std::vector<std::pair<std::string, Value>>;

/// Immutable, and cheap to copy.
class Value {
 public:
  enum class Kind : unsigned char {
    undefined,
    none,
    boolean,
    integer,
    real,
    digits,  ///< An integer beyond 64 bits, which can only be written out again.
    string,
    list,
    tuple,
    view,  ///< A range, or the keys, values or items of an object.
    generator,
    object,
    // These are handles to what the evaluator owns.
    space,  ///< What `namespace()` gives.
    loop,
    function,  ///< A macro, or something built in.
  };

  Value() = default;
  explicit Value(std::string string, Kind kind = Kind::string);
  explicit Value(List items, Kind kind = Kind::list);
  /// A key that repeats keeps its first place and its last value.
  explicit Value(Members members);
  static Value undefined(std::string name) { return Value(std::move(name), Kind::undefined); }
  static Value none() { return {Kind::none, 0}; }
  static Value boolean(bool value) { return {Kind::boolean, value ? 1 : 0}; }
  static Value integer(std::int64_t value) { return {Kind::integer, value}; }
  static Value real(double value);
  static Value handle(Kind kind, std::size_t number) { return {kind, static_cast<std::int64_t>(number)}; }
  /// A method that is named but not called. It is defined and true, and good for nothing else.
  static Value method() { return {Kind::function, -1}; }
  /// The inverse of `as_key`.
  static Value of_key(const std::string& key);

  Kind kind() const { return kind_; }
  bool is(Kind kind) const { return kind_ == kind; }
  bool is_absent() const { return is(Kind::undefined) || is(Kind::none); }
  bool is_integral() const { return is(Kind::boolean) || is(Kind::integer); }
  bool is_number() const { return is_integral() || is(Kind::real); }
  bool is_sequence() const { return is(Kind::list) || is(Kind::tuple) || is(Kind::view) || is(Kind::generator); }
  bool is_handle() const { return kind_ >= Kind::space; }
  bool is_key() const { return is(Kind::string) || is(Kind::integer); }
  /// Whether it is a string marked `safe`. One that is added to it is escaped for HTML.
  bool is_markup() const { return is(Kind::string) && bits_ != 0; }
  /// Python's `is`.
  bool is_same(const Value& other) const {
    return kind_ == other.kind_ && bits_ == other.bits_ && data_ == other.data_;
  }

  /// Each throws for a value of another kind.
  std::int64_t as_integer() const;
  double as_real() const;
  const std::string& as_string() const;
  const List& as_list() const;
  const Members& as_object() const;
  std::size_t as_handle() const;
  /// How an object spells this key. An integer follows a byte that no text has.
  std::string as_key() const;
  Value as_markup() const;

  /// An object's member. Undefined if there is none, or if this is no object.
  Value operator[](std::string_view key) const;
  /// What a loop visits: items, keys or characters.
  List iterate() const;
  bool truthy() const;
  bool operator==(const Value& other) const;

  /// Python's `str` and `repr`.
  std::string str() const;
  std::string repr() const;
  /// "a string", for errors.
  std::string description() const;
  /// Roughly its size when written out.
  std::size_t bytes() const;

 private:
  struct Data;
  Value(Kind kind, std::int64_t bits) : kind_(kind), bits_(bits) {}
  void expect(bool ok, const char* what) const;

  Kind kind_ = Kind::undefined;
  std::int64_t bits_ = 0;
  std::shared_ptr<const Data> data_;
};

using Kind = Value::Kind;

}  // namespace pb::lm::jinja
