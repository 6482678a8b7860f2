// A template's syntax tree.
#pragma once

#include <pullback/lm/chat/jinja/builtins.h>

namespace pb::lm::jinja {

struct Node {
  /// The comments list each type's children.
  enum class Type : unsigned char {
    block,       ///< statements
    scope,       ///< A block whose variables end with it.
    output,      ///< expression
    branch,      ///< condition and block, for the `if` and each `elif`; then the `else` block
    loop,        ///< target, sequence, condition, body, `else` block. `name` may be "recursive".
    assign,      ///< target, expression. A target is a variable, a namespace's attribute or a sequence of targets.
    jump,        ///< `name` is "break" or "continue".
    generation,  ///< scope
    literal,     ///< `value`
    variable,    ///< `name`
    sequence,    ///< items. `name` is the opening bracket.
    object,      ///< key, value, key, value...
    capture,     ///< A scope, whose output is the value.
    macro,       ///< a default for each parameter in `names`, then the body
    attribute,   ///< owner, key
    item,        ///< owner, key
    slice,       ///< owner, start, stop, step
    filter,      ///< subject, arguments. `names` are their keywords, or "*" or "**". `builtin` is null if unknown.
    test,        ///< the same
    call,        ///< function, arguments, with `names` as above
    negation,    ///< operand
    logical,     ///< left, right. `name` is "and" or "or".
    binary,      ///< left, right. `name` is the operator.
    comparison,  ///< operands, with the operators in `names` between them
    choice,      ///< value, condition, alternative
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
