#include <pullback/lm/chat/jinja/builtins.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>

namespace pb::lm::jinja {
namespace {

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

}  // namespace

void Budget::spend(std::size_t steps) {
  steps_ += steps;
  require<InputError>(steps_ <= max_steps, "rendering takes more than ", max_steps, " steps");
}

Value Budget::visit(Value value) {
  spend(value.is_sequence()      ? value.as_list().size()
        : value.is(Kind::object) ? value.as_object().size()
                                 : value.bytes() / bytes_per_step);
  return value;
}

List Budget::iterate(const Value& value) {
  if (value.is(Kind::string)) spend(value.bytes());
  if (value.is(Kind::object)) spend_bytes(value.bytes());
  return visit(value).iterate();
}

Value Builtin::operator()(const Value& self, Arguments arguments, Budget& budget) const {
  budget.spend(1 + arguments.positional.size() + arguments.named.size());
  if ((traits & glances) == 0) budget.spend_bytes(budget.visit(self).bytes());
  Call call{self, List(parameters.size()), {}, budget};
  for (std::size_t i = 0; i < arguments.positional.size(); ++i) {
    budget.spend_bytes(arguments.positional[i].bytes());
    (i < parameters.size() ? call.bound[i] : call.rest.positional.emplace_back()) = std::move(arguments.positional[i]);
  }
  for (auto& [keyword, value] : arguments.named) {
    budget.spend_bytes(value.bytes());
    const std::size_t i = std::ranges::find(parameters, keyword) - parameters.begin();
    (i < parameters.size() ? call.bound[i] : call.rest.named.emplace_back(keyword, Value()).second) = std::move(value);
  }
  if ((traits & variadic) == 0 && !(call.rest.positional.empty() && call.rest.named.empty())) {
    fail<InputError>("the argument ",
                     call.rest.named.empty() ? text(parameters.size() + 1) : excerpt(call.rest.named[0].first), " of ",
                     name, " is not supported");
  }
  const Value result = function(call);
  if ((traits & glances) == 0) budget.visit(result);
  return (traits & keeps_markup) != 0 && self.is_markup() ? result.as_markup() : result;
}

const Builtin* find_filter(std::string_view name) {
  const Builtin* found = find_builtin(text_filters(), name);
  return found != nullptr ? found : find_builtin(list_filters(), name);
}

const Builtin* find_test(std::string_view name) { return find_builtin(tests(), name); }

const Builtin* find_method(Kind kind, std::string_view name) { return find_builtin(methods_of(kind), name); }

const Builtin& supported(const Builtin* found, std::string_view what, std::string_view name) {
  if (found == nullptr) fail<InputError>("the ", what, " ", excerpt(name), " is not supported");
  return *found;
}

List pairs(const Value& object) {
  List items;
  for (const auto& [key, value] : object.as_object()) items.emplace_back(List{Value::of_key(key), value}, Kind::tuple);
  return items;
}

}  // namespace pb::lm::jinja
