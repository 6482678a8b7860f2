// A template's syntax tree.
#pragma once

#include <pullback/lm/jinja/filters.h>

namespace pb::lm::jinja {

struct Node {
  /// The comments list each type's children.
  enum class Type : unsigned char {
    block,      ///< statements
    output,     ///< expression
    branch,     ///< condition and block, for the `if` and each `elif`; then the `else` block
    loop,       ///< sequence, condition, body, `else` block. `names` are the variables.
    assign,     ///< expression. `names` is a variable, or a namespace and its member.
    jump,       ///< `name` is "break" or "continue".
    literal,    ///< `value`
    variable,   ///< `name`
    sequence,   ///< items. `name` is the opening bracket.
    object,     ///< key, value, key, value...
    attribute,  ///< owner, key
    item,       ///< owner, key
    slice,      ///< owner, start, stop, step
    builtin,    ///< subject, and one argument for each parameter of `builtin`
    function,   ///< arguments. `names` are their keywords.
    negation,   ///< operand
    logical,    ///< left, right. `name` is "and" or "or".
    binary,     ///< left, right. `name` is the operator.
    choice,     ///< value, condition, alternative
  };

  Type type = Type::literal;
  int line = 0, height = 1;
  std::string name{};
  std::vector<std::string> names{};
  std::vector<Node> children{};
  Value value{};
  const Builtin* builtin = nullptr;
};

/// Errors start with the line.
Node parse(std::string_view source);

}  // namespace pb::lm::jinja
