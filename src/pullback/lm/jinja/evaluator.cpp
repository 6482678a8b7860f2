#include <pullback/lm/jinja/evaluator.h>
#include <pullback/lm/jinja/operators.h>
#include <pullback/lm/jinja/strings.h>
#include <pullback/lm/unicode.h>

#include <algorithm>
#include <map>

namespace pb::lm::jinja {
namespace {

using Type = Node::Type;
using Variables = std::map<std::string, Value, std::less<>>;

/// A step is a node of the tree, an item of a list or a run of bytes, so this bounds both time and memory.
constexpr std::size_t max_steps = 5'000'000, bytes_per_step = 64;

class Evaluator {
 public:
  std::string run(const Node& root, const Members& variables) {
    for (const auto& [name, value] : variables) scopes_[0][name] = value;
    try {
      execute(root);
    } catch (InputError& error) {
      error.wrap(text("line ", line_, ": "));
      throw;
    }
    return std::move(out_);
  }

 private:
  enum class Flow : unsigned char { onward, next_item, leave_loop };

  void spend(std::size_t steps) {
    steps_ += steps;
    require<InputError>(steps_ <= max_steps, "rendering takes more than ", max_steps, " steps");
  }

  /// Pays for one pass over the top level of `value`.
  Value visit(Value value) {
    spend(value.is_sequence()      ? value.as_list().size()
          : value.is(Kind::object) ? value.as_object().size()
                                   : value.bytes() / bytes_per_step);
    return value;
  }

  Flow execute(const Node& node) {
    spend(1);
    const std::vector<Node>& parts = node.children;
    switch (node.type) {
      case Type::output:
        out_ += evaluate(parts[0]).str();
        require<InputError>(out_.size() <= max_bytes, "the output is longer than ", max_bytes >> 20, " MiB");
        break;
      case Type::branch:
        for (std::size_t i = 0; i + 1 < parts.size(); i += 2) {
          if (evaluate(parts[i]).truthy()) return execute(parts[i + 1]);
        }
        return execute(parts.back());
      case Type::loop: return loop(node);
      case Type::assign: {
        Value value = evaluate(parts[0]);
        Variables& owner = node.names.size() == 1 ? scopes_.back() : spaces_[look_up(node.names[0]).as_space()];
        owner[node.names.back()] = std::move(value);
        break;
      }
      case Type::jump: return node.name == "break" ? Flow::leave_loop : Flow::next_item;
      default:
        for (const Node& part : parts) {
          if (const Flow flow = execute(part); flow != Flow::onward) return flow;
        }
    }
    return Flow::onward;
  }

  /// Each pass starts with a fresh scope: only a namespace carries a value to the next pass, or out of the loop.
  void start_pass(const Node& node, const Value& item) {
    const List values = node.names.size() == 1 ? List{item} : visit(item).iterate();
    require<InputError>(values.size() == node.names.size(), "cannot unpack ", values.size(), " values into ",
                        node.names.size(), " names");
    spend(values.size());
    scopes_.back().clear();
    for (std::size_t i = 0; i < values.size(); ++i) scopes_.back()[node.names[i]] = values[i];
  }

  Flow loop(const Node& node) {
    const List candidates = evaluate(node.children[0]).iterate();
    scopes_.emplace_back();
    List items;
    for (const Value& item : candidates) {
      start_pass(node, item);
      if (evaluate(node.children[1]).truthy()) items.push_back(item);
    }
    const std::int64_t size = std::ssize(items);
    for (std::int64_t i = 0; i < size; ++i) {
      start_pass(node, items[i]);
      Members state{{"index", Value::integer(i + 1)},       {"index0", Value::integer(i)},
                    {"revindex", Value::integer(size - i)}, {"revindex0", Value::integer(size - i - 1)},
                    {"first", Value::boolean(i == 0)},      {"last", Value::boolean(i + 1 == size)},
                    {"length", Value::integer(size)},       {"depth", Value::integer(1)},
                    {"depth0", Value::integer(0)}};
      if (i > 0) state.emplace_back("previtem", items[i - 1]);
      if (i + 1 < size) state.emplace_back("nextitem", items[i + 1]);
      scopes_.back()["loop"] = visit(Value(std::move(state)));
      if (execute(node.children[2]) == Flow::leave_loop) break;
    }
    scopes_.back().clear();
    const Flow flow = size == 0 ? execute(node.children[3]) : Flow::onward;
    scopes_.pop_back();
    return flow;
  }

  Value look_up(const std::string& name) const {
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->find(name); found != scope->end()) return found->second;
    }
    return Value::undefined(name);
  }

  Value evaluate(const Node& node) {
    spend(1);
    const std::vector<Node>& parts = node.children;
    if (node.type == Type::logical) {
      const Value left = evaluate(parts[0]);
      return left.truthy() == (node.name == "or") ? left : evaluate(parts[1]);
    }
    if (node.type == Type::choice) return evaluate(parts[evaluate(parts[1]).truthy() ? 0 : 2]);
    List operands;
    operands.reserve(parts.size());
    for (const Node& part : parts) operands.push_back(evaluate(part));
    line_ = node.line;
    return combine(node, std::move(operands));
  }

  Value combine(const Node& node, List operands) {
    switch (node.type) {
      case Type::variable: return look_up(node.name);
      case Type::sequence: return Value(std::move(operands), node.name == "(" ? Kind::tuple : Kind::list);
      case Type::object: {
        Members members;
        for (std::size_t i = 0; i < operands.size(); i += 2) {
          members.emplace_back(visit(operands[i]).as_string(), operands[i + 1]);
        }
        return Value(std::move(members));
      }
      case Type::attribute:
      case Type::item: return member(node, operands[0], operands[1]);
      case Type::slice:
        spend(operands[0].is(Kind::string) ? operands[0].bytes() : 0);
        return slice(visit(operands[0]), operands[1], operands[2], operands[3]);
      case Type::builtin: return builtin(*node.builtin, operands[0], {operands.begin() + 1, operands.end()});
      case Type::function: return function(node, operands);
      case Type::negation: return Value::boolean(!operands[0].truthy());
      case Type::binary:
        spend((operands[0].bytes() + operands[1].bytes()) / bytes_per_step);
        return visit(binary(node.name, operands[0], visit(operands[1])));
      default: return node.value;
    }
  }

  Value member(const Node& node, const Value& owner, const Value& key) {
    spend(key.bytes() / bytes_per_step);
    if (owner.is(Kind::space)) {
      const Variables& space = spaces_[owner.as_space()];
      const auto found = space.find(key.as_string());
      return found == space.end() ? Value::undefined(key.as_string()) : found->second;
    }
    if (owner.is(Kind::string) && key.is_integral()) spend(owner.bytes());
    if (owner.is(Kind::object)) spend(owner.as_object().size() / 8);
    return node.type == Type::item ? item(owner, key) : attribute(owner, key);
  }

  Value builtin(const Builtin& builtin, const Value& subject, const List& arguments) {
    if (builtin.iterates && subject.is(Kind::string)) spend(subject.bytes());
    if (builtin.name != "length" || !subject.is_sequence()) spend(visit(subject).bytes() / bytes_per_step);
    for (const Value& argument : arguments) spend(argument.bytes() / bytes_per_step);
    return visit(builtin.call(subject, arguments));
  }

  Value function(const Node& node, const List& arguments) {
    const auto positional = static_cast<std::size_t>(std::ranges::count(node.names, ""));
    if (node.name == "raise_exception" && arguments.size() == 1) {
      fail<InputError>("the template refuses the chat: ", valid_utf8(arguments[0].str().substr(0, 500), true));
    }
    if (node.name == "namespace" && positional == 0) {
      spend(2 * arguments.size());
      Variables& space = spaces_.emplace_back();
      for (std::size_t i = 0; i < arguments.size(); ++i) space[node.names[i]] = arguments[i];
      return Value::space(std::ssize(spaces_) - 1);
    }
    if (node.name == "range" && positional == arguments.size() && positional >= 1 && positional <= 3) {
      const std::int64_t stop = arguments[positional > 1 ? 1 : 0].as_integer();
      const std::int64_t step = positional > 2 ? arguments[2].as_integer() : 1;
      require<InputError>(step != 0, "the step of a range is zero");
      List numbers;
      for (std::int64_t i = positional > 1 ? arguments[0].as_integer() : 0; step > 0 ? i < stop : i > stop;) {
        numbers.push_back(Value::integer(i));
        check_size(0, numbers.size());
        if (__builtin_add_overflow(i, step, &i)) break;
      }
      return visit(Value(std::move(numbers), Kind::tuple));
    }
    fail<InputError>("this call of the function ", excerpt(node.name), " is not supported");
  }

  std::vector<Variables> scopes_{1}, spaces_;
  std::string out_;
  std::size_t steps_ = 0;
  int line_ = 1;
};

}  // namespace

std::string render(const Node& root, const Members& variables) { return Evaluator().run(root, variables); }

}  // namespace pb::lm::jinja
