#include <pullback/core/scoped.h>
#include <pullback/lm/chat/jinja/evaluator.h>
#include <pullback/lm/chat/jinja/formatting.h>
#include <pullback/lm/chat/jinja/operators.h>
#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/unicode.h>

#include <algorithm>
#include <array>
#include <deque>
#include <map>

namespace pb::lm::jinja {
namespace {

using Type = Node::Type;
using Variables = std::map<std::string, Value, std::less<>>;

/// Of nodes being run at once, which bounds the stack when macros recurse.
constexpr int max_recursion = 768;
/// The steps that pay for the memory of a namespace, a loop or a macro, which last as long as the rendering.
constexpr std::size_t handle_steps = 8;

/// The handles of these functions are their places here. Those of macros follow.
constexpr std::array<std::string_view, 5> globals{"dict", "namespace", "raise_exception", "range", "strftime_now"};

struct Scope {
  std::shared_ptr<const Scope> outer;
  Variables variables{};
};

struct Macro {
  const Node* node;
  std::shared_ptr<const Scope> scope;
};

struct Loop {
  const Node* node;
  std::shared_ptr<Scope> scope;
  std::int64_t depth = 0, index = 0;
  List items{};
  std::optional<List> watched{};  // by `loop.changed`

  Value member(std::string_view name) const {
    const std::int64_t size = std::ssize(items);
    if (name == "index" || name == "index0") return Value::integer(index + (name == "index" ? 1 : 0));
    if (name == "first" || name == "last") return Value::boolean(index == (name == "first" ? 0 : size - 1));
    if (name == "revindex" || name == "revindex0") return Value::integer(size - index - (name == "revindex" ? 0 : 1));
    if (name == "depth" || name == "depth0") return Value::integer(depth + (name == "depth" ? 1 : 0));
    if (name == "length") return Value::integer(size);
    if (name == "previtem" && index > 0) return items[index - 1];
    if (name == "nextitem" && index + 1 < size) return items[index + 1];
    return Value::undefined(std::string(name.substr(0, 64)));
  }
};

Value range(const List& arguments) {
  const std::size_t count = arguments.size();
  require<InputError>(count >= 1 && count <= 3, "range takes one to three arguments");
  const std::int64_t stop = arguments[count > 1 ? 1 : 0].as_integer(), step = count > 2 ? arguments[2].as_integer() : 1;
  require<InputError>(step != 0, "the step of a range is zero");
  List numbers;
  for (std::int64_t i = count > 1 ? arguments[0].as_integer() : 0; step > 0 ? i < stop : i > stop;) {
    numbers.push_back(Value::integer(i));
    check_size(0, numbers.size());
    if (__builtin_add_overflow(i, step, &i)) break;
  }
  return Value(std::move(numbers), Kind::view);
}

class Evaluator {
 public:
  explicit Evaluator(std::string_view date) : date_(date) {}

  Rendering run(const Node& root, const Members& variables) {
    for (std::size_t i = 0; i < globals.size(); ++i) {
      if (globals[i] != "strftime_now" || !date_.empty()) define(globals[i], Value::handle(Kind::function, i));
    }
    for (const auto& [name, value] : variables) define(name, value);
    try {
      execute(root);
    } catch (InputError& error) {
      error.wrap(text("line ", line_, ": "));
      throw;
    }
    return out_.finish();
  }

 private:
  enum class Flow : unsigned char { onward, next_item, leave_loop };

  Scoped<int> descend() {
    budget_.spend(1);
    require<InputError>(depth_ < max_recursion, "macros or loops recurse too deeply");
    return {depth_, depth_ + 1};
  }
  Scoped<std::shared_ptr<Scope>> enter(std::shared_ptr<const Scope> outer) {
    return {scope_, std::make_shared<Scope>(Scope{std::move(outer)})};
  }
  void define(std::string_view name, Value value) { scope_->variables[std::string(name)] = std::move(value); }

  Value look_up(const std::string& name) const {
    for (const Scope* scope = scope_.get(); scope != nullptr; scope = scope->outer.get()) {
      if (const auto found = scope->variables.find(name); found != scope->variables.end()) return found->second;
    }
    return Value::undefined(name);
  }

  Flow execute(const Node& node) {
    const auto deeper = descend();
    const std::vector<Node>& parts = node.children;
    switch (node.type) {
      case Type::output: out_.write(node, evaluate(parts[0]).str(), in_loop_); break;
      case Type::branch:
        for (std::size_t i = 0; i + 1 < parts.size(); i += 2) {
          if (evaluate(parts[i]).truthy()) return execute(parts[i + 1]);
        }
        return execute(parts.back());
      case Type::loop: return loop({&node, scope_}, evaluate(parts[1]));
      case Type::assign: assign(parts[0], evaluate(parts[1])); break;
      case Type::jump: return node.name == "break" ? Flow::leave_loop : Flow::next_item;
      case Type::generation: {
        const std::size_t begin = out_.size();
        execute(parts[0]);
        out_.mark_generated(begin);
        break;
      }
      case Type::scope: {
        const auto inner = enter(scope_);
        return execute_all(parts);
      }
      default: return execute_all(parts);
    }
    return Flow::onward;
  }

  Flow execute_all(const std::vector<Node>& statements) {
    for (const Node& statement : statements) {
      if (const Flow flow = execute(statement); flow != Flow::onward) return flow;
    }
    return Flow::onward;
  }

  void assign(const Node& target, const Value& value) {
    budget_.spend(1);
    const std::vector<Node>& parts = target.children;
    if (target.type == Type::variable) {
      define(target.name, value);
    } else if (target.type == Type::attribute) {
      const Value owner = look_up(parts[0].name);
      if (!owner.is(Kind::space)) fail<InputError>("expected a namespace, got ", owner.description());
      spaces_[owner.as_handle()][parts[1].value.as_string()] = value;
    } else {
      const List values = budget_.iterate(value);
      require<InputError>(values.size() == parts.size(), "cannot unpack ", values.size(), " values into ", parts.size(),
                          " names");
      for (std::size_t i = 0; i < parts.size(); ++i) assign(parts[i], values[i]);
    }
  }

  /// Each pass has a fresh scope: only a namespace carries a value to the next pass, or out of the loop.
  Flow loop(Loop start, const Value& sequence) {
    budget_.spend(handle_steps);
    const Value handle = Value::handle(Kind::loop, loops_.size());
    Loop& state = loops_.emplace_back(std::move(start));
    const std::vector<Node>& parts = state.node->children;
    const Scoped inside(in_loop_, true);
    state.items = budget_.iterate(sequence);
    if (parts[2].type != Type::literal || !parts[2].value.truthy()) {
      std::erase_if(state.items, [&](const Value& item) {
        const auto pass = enter(state.scope);
        assign(parts[0], item);
        return !evaluate(parts[2]).truthy();
      });
    }
    for (std::size_t i = 0; i < state.items.size(); ++i) {
      const auto pass = enter(state.scope);
      state.index = static_cast<std::int64_t>(i);
      assign(parts[0], state.items[i]);
      define("loop", handle);
      if (execute(parts[3]) == Flow::leave_loop) break;
    }
    state.index = 0;
    if (!std::exchange(state.items, {}).empty()) return Flow::onward;
    const auto otherwise = enter(state.scope);
    return execute(parts[4]);
  }

  Value evaluate(const Node& node) {
    const auto deeper = descend();
    const std::vector<Node>& parts = node.children;
    line_ = node.line;
    switch (node.type) {
      case Type::literal: return node.value;
      case Type::variable: return look_up(node.name);
      case Type::logical: {
        const Value left = evaluate(parts[0]);
        return left.truthy() == (node.name == "or") ? left : evaluate(parts[1]);
      }
      case Type::choice: return evaluate(parts[evaluate(parts[1]).truthy() ? 0 : 2]);
      case Type::comparison: return compare(node);
      case Type::capture: return out_.capture([&] { execute(parts[0]); });
      case Type::macro:
        budget_.spend(handle_steps);
        macros_.push_back({&node, scope_});
        return Value::handle(Kind::function, globals.size() + macros_.size() - 1);
      case Type::filter:
      case Type::test: return apply(node);
      case Type::call: return call(node);
      default: break;
    }
    List operands;
    operands.reserve(parts.size());
    for (const Node& part : parts) operands.push_back(evaluate(part));
    line_ = node.line;
    return combine(node, std::move(operands));
  }

  Value combine(const Node& node, List operands) {
    switch (node.type) {
      case Type::sequence: return Value(std::move(operands), node.name == "(" ? Kind::tuple : Kind::list);
      case Type::object: {
        Members members;
        for (std::size_t i = 0; i < operands.size(); i += 2) {
          members.emplace_back(budget_.visit(operands[i]).as_key(), operands[i + 1]);
        }
        return Value(std::move(members));
      }
      case Type::slice: return slice(operands[0], operands[1], operands[2], operands[3], budget_);
      case Type::negation: return Value::boolean(!operands[0].truthy());
      case Type::binary: return binary(node.name, operands[0], operands[1], budget_);
      default: return member(node, operands[0], operands[1]);
    }
  }

  Value compare(const Node& node) {
    Value left = evaluate(node.children[0]);
    for (std::size_t i = 0; i < node.names.size(); ++i) {
      Value right = evaluate(node.children[i + 1]);
      if (!binary(node.names[i], left, right, budget_).truthy()) return Value::boolean(false);
      left = std::move(right);
    }
    return Value::boolean(true);
  }

  Value member(const Node& node, const Value& owner, const Value& key) {
    if (owner.is(Kind::loop)) return loops_[owner.as_handle()].member(key.as_string());
    if (owner.is(Kind::space)) {
      const Variables& space = spaces_[owner.as_handle()];
      const auto found = space.find(budget_.visit(key).as_string());
      return found == space.end() ? Value::undefined(key.as_string()) : found->second;
    }
    return node.type == Type::item ? item(owner, key, budget_) : attribute(owner, key, budget_);
  }

  Arguments arguments_of(const Node& node) {
    Arguments all;
    for (std::size_t i = 0; i < node.names.size(); ++i) {
      Value value = evaluate(node.children[i + 1]);
      if (node.names[i].empty()) {
        all.positional.push_back(std::move(value));
      } else if (node.names[i] == "*") {
        std::ranges::move(budget_.iterate(value), std::back_inserter(all.positional));
      } else if (node.names[i] == "**") {
        budget_.spend(value.bytes());
        std::ranges::copy(value.as_object(), std::back_inserter(all.named));
      } else {
        all.named.emplace_back(node.names[i], std::move(value));
      }
    }
    line_ = node.line;
    return all;
  }

  Value apply(const Node& node) {
    const Builtin& builtin = supported(node.builtin, node.type == Type::test ? "test" : "filter", node.name);
    const Value subject = evaluate(node.children[0]);
    return builtin(subject, arguments_of(node), budget_);
  }

  Value call(const Node& node) {
    const Node& callee = node.children[0];
    if (callee.type != Type::attribute) {
      const Value function = evaluate(callee);
      if (function.is(Kind::undefined)) supported(nullptr, "function", callee.name);
      return invoke(function, arguments_of(node));
    }
    const Value owner = evaluate(callee.children[0]), key = callee.children[1].value;
    Arguments arguments = arguments_of(node);
    const std::string name = key.str();
    if (const Builtin* method = find_method(owner.kind(), name)) return (*method)(owner, std::move(arguments), budget_);
    if (owner.is(Kind::loop)) return call_on_loop(loops_[owner.as_handle()], name, arguments.positional);
    const Value function = member(callee, owner, key);
    if (function.is(Kind::undefined)) {
      fail<InputError>("the method ", excerpt(name), " of ", owner.description(), " is not supported");
    }
    return invoke(function, std::move(arguments));
  }

  Value call_on_loop(Loop& state, const std::string& method, const List& values) {
    if (method == "cycle" && !values.empty()) return values[state.index % values.size()];
    if (method != "changed") supported(nullptr, "loop method", method);
    budget_.spend(Value(values).bytes());
    return Value::boolean(std::exchange(state.watched, values) != values);
  }

  Value invoke(const Value& function, Arguments arguments) {
    if (function.is(Kind::loop)) {
      const Loop& outer = loops_[function.as_handle()];
      require<InputError>(outer.node->name == "recursive" && arguments.positional.size() == 1,
                          "only a recursive loop can be called, with one argument");
      return out_.capture([&] { loop({outer.node, outer.scope, outer.depth + 1}, arguments.positional[0]); });
    }
    if (!function.is(Kind::function)) fail<InputError>("cannot call ", function.description());
    const std::size_t number = function.as_handle();
    if (number < globals.size()) return call_global(globals[number], arguments);
    require<InputError>(number - globals.size() < macros_.size(), "calling a stored method is not supported");
    return call_macro(macros_[number - globals.size()], std::move(arguments));
  }

  Value call_macro(const Macro& macro, Arguments arguments) {
    const Node& node = *macro.node;
    const auto inner = enter(macro.scope);
    budget_.spend((1 + node.names.size()) * (1 + arguments.named.size()));
    for (std::size_t i = 0; i < node.names.size(); ++i) {
      const auto named = std::ranges::find(arguments.named, node.names[i], &Members::value_type::first);
      if (i < arguments.positional.size()) {
        define(node.names[i], arguments.positional[i]);
      } else if (named != arguments.named.end()) {
        define(node.names[i], named->second);
        arguments.named.erase(named);
      } else {
        define(node.names[i], evaluate(node.children[i]));
      }
    }
    if (!arguments.named.empty() && arguments.named.back().first == "caller") {
      define("caller", arguments.named.back().second);
      arguments.named.pop_back();
    }
    if (node.name != "caller") {
      const auto used = static_cast<std::ptrdiff_t>(std::min(node.names.size(), arguments.positional.size()));
      define("varargs", Value(List(arguments.positional.begin() + used, arguments.positional.end()), Kind::tuple));
      define("kwargs", Value(std::move(arguments.named)));
    }
    return out_.capture([&] { execute(node.children.back()); });
  }

  Value call_global(std::string_view name, const Arguments& arguments) {
    const List& given = arguments.positional;
    if (name == "range") return budget_.visit(range(given));
    if (name == "dict" || name == "namespace") {
      Members members;
      for (const Value& source : given) {
        budget_.spend_bytes(source.bytes());
        for (const Value& pair : source.is(Kind::object) ? pairs(source) : budget_.iterate(source)) {
          require<InputError>(pair.as_list().size() == 2, name, " takes pairs of a key and a value");
          members.emplace_back(pair.as_list()[0].as_key(), pair.as_list()[1]);
        }
      }
      members.insert(members.end(), arguments.named.begin(), arguments.named.end());
      budget_.spend(handle_steps + 2 * members.size());
      if (name == "dict") return Value(std::move(members));
      spaces_.emplace_back(members.rbegin(), members.rend());
      return Value::handle(Kind::space, spaces_.size() - 1);
    }
    require<InputError>(given.size() + arguments.named.size() == 1, name, " takes one argument");
    const Value argument = budget_.visit(given.empty() ? arguments.named[0].second : given[0]);
    if (name == "strftime_now") return budget_.visit(format_date(date_, argument.as_string()));
    fail<InputError>("the template refuses the chat: ", valid_utf8(argument.str().substr(0, 500)));
  }

  std::string_view date_;
  Budget budget_;
  Output out_{budget_};
  std::shared_ptr<Scope> scope_ = std::make_shared<Scope>();
  std::deque<Variables> spaces_;
  std::deque<Macro> macros_;
  std::deque<Loop> loops_;
  int depth_ = 0, line_ = 1;
  bool in_loop_ = false;
};

}  // namespace

Rendering render(const Node& root, const Members& variables, std::string_view date) {
  return Evaluator(date).run(root, variables);
}

}  // namespace pb::lm::jinja
