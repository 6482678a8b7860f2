// The filters, tests and methods that templates may use, and how they are called.
#pragma once

#include <pullback/lm/text/value.h>

#include <span>

namespace pb::lm::jinja {

/// The steps left to one rendering. A step is a node of the tree, an item of a list or a run of bytes, so the budget
/// bounds both time and memory.
class Budget {
 public:
  void spend(std::size_t steps);
  void spend_bytes(std::size_t bytes) { spend(bytes / bytes_per_step); }
  /// Pays for one pass over the top level of `value`.
  Value visit(Value value);
  /// As `value.iterate()`, paid for.
  List iterate(const Value& value);

 private:
  static constexpr std::size_t max_steps = 5'000'000, bytes_per_step = 64;
  std::size_t steps_ = 0;
};

struct Arguments {
  List positional{};
  Members named{};
};

/// What a builtin is given.
struct Call {
  /// The argument for a parameter: undefined, if the template gave none.
  const Value& operator[](std::size_t parameter) const { return bound[parameter]; }

  const Value& self;
  List bound;
  Arguments rest;  ///< Those beyond the parameters, for a variadic builtin.
  Budget& budget;
};

struct Builtin {
  enum Trait : unsigned char {
    variadic = 1,
    glances = 2,       ///< Its cost does not grow with its subject, or it pays for that itself.
    keeps_markup = 4,  ///< The result of a `safe` string is safe.
  };

  std::string_view name;
  /// In Jinja's order.
  std::vector<std::string_view> parameters;
  Value (*function)(const Call& call);
  unsigned traits = 0;

  Value operator()(const Value& self, Arguments arguments, Budget& budget) const;
};

using enum Builtin::Trait;

std::span<const Builtin> text_filters();
std::span<const Builtin> list_filters();
std::span<const Builtin> tests();
/// Those of a string or an object.
std::span<const Builtin> methods_of(Kind kind);

/// Each gives null for a name that it does not know.
const Builtin* find_filter(std::string_view name);
const Builtin* find_test(std::string_view name);
const Builtin* find_method(Kind kind, std::string_view name);
/// `*found`, or an error that says "the WHAT 'NAME' is not supported".
const Builtin& supported(const Builtin* found, std::string_view what, std::string_view name);

/// An object's keys and values, as tuples.
List pairs(const Value& object);

}  // namespace pb::lm::jinja
