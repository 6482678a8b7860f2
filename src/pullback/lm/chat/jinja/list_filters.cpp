// The filters of lists and objects. Those that are lazy in Jinja give a generator, which is true and has no length.
#include <pullback/lm/chat/jinja/builtins.h>
#include <pullback/lm/chat/jinja/operators.h>
#include <pullback/lm/text/strings.h>

#include <algorithm>
#include <bit>
#include <list>
#include <numeric>
#include <set>

namespace pb::lm::jinja {
namespace {

/// The member of `value` at a path such as "function.name" or "0". With no path, `value` itself.
Value follow(Value value, const Value& path, Budget& budget) {
  if (!path.is(Kind::string)) return path.is_absent() ? value : item(value, path, budget);
  for (std::string_view rest = path.as_string();;) {
    const std::string step(rest.substr(0, rest.find('.')));
    const bool is_index = !step.empty() && step.size() < 10 && step.find_first_not_of("0123456789") == step.npos;
    value = item(value, is_index ? Value::integer(std::stoi(step)) : Value(step), budget);
    if (step.size() == rest.size()) return value;
    rest.remove_prefix(step.size() + 1);
  }
}

/// What each item is compared by.
List keys_of(const List& items, const Value& path, const Value& case_sensitive, Budget& budget) {
  List keys;
  for (const Value& each : items) {
    const Value key = follow(each, path, budget);
    budget.spend((1 + key.bytes() / 16) * std::bit_width(items.size()));
    keys.push_back(key.is(Kind::string) && !case_sensitive.truthy() ? Value(lower(key.as_string())) : key);
  }
  return keys;
}

List sorted(const List& items, const List& keys, bool reverse) {
  std::list<std::size_t> order(items.size());
  std::iota(order.begin(), order.end(), 0);
  order.sort([&](auto a, auto b) { return less(keys[reverse ? b : a], keys[reverse ? a : b]); });
  List result;
  for (const std::size_t i : order) result.push_back(items[i]);
  return result;
}

Value sort(const Call& c) {
  const List items = c.budget.iterate(c.self);
  require<InputError>(c[2].str().find(',') == std::string::npos, "sorting by several attributes is not supported");
  return Value(sorted(items, keys_of(items, c[2], c[1], c.budget), c[0].truthy()));
}

Value dictsort(const Call& c) {
  const List items = pairs(c.self);
  const Value by = Value::integer(c[1].str() == "value" ? 1 : 0);
  return Value(sorted(items, keys_of(items, by, c[0], c.budget), c[2].truthy()));
}

Value unique(const Call& c) {
  const List items = c.budget.iterate(c.self), keys = keys_of(items, c[1], c[0], c.budget);
  std::set<std::string> seen;
  List kept;
  for (std::size_t i = 0; i < items.size(); ++i) {
    if (seen.insert(keys[i].repr()).second) kept.push_back(items[i]);
  }
  return Value(std::move(kept), Kind::generator);
}

template <bool greatest>
Value extreme(const Call& c) {
  const List items = c.budget.iterate(c.self), keys = keys_of(items, c[1], c[0], c.budget);
  if (items.empty()) return {};
  return items[(greatest ? std::ranges::max_element(keys, less) : std::ranges::min_element(keys, less)) - keys.begin()];
}

Value join_items(const Call& c) {
  const std::string separator = c[0].str();
  const List items = c.budget.iterate(c.self);
  std::string joined;
  for (const Value& each : items) {
    joined.append(&each == items.data() ? "" : separator).append(follow(each, c[1], c.budget).str());
    check_size(joined.size());
  }
  return Value(std::move(joined));
}

Value sum(const Call& c) {
  Value total = c[1].is(Kind::undefined) ? Value::integer(0) : c[1];
  for (const Value& each : c.budget.iterate(c.self)) total = binary("+", total, follow(each, c[0], c.budget), c.budget);
  return total;
}

Value length(const Call& c) {
  const Value& x = c.self;
  require<InputError>(!x.is(Kind::generator), "a generator has no length");
  if (x.is(Kind::string)) c.budget.visit(x);
  const std::size_t size = x.is(Kind::string)      ? count_chars(x.as_string())
                           : x.is(Kind::object)    ? x.as_object().size()
                           : x.is(Kind::undefined) ? 0
                                                   : x.as_list().size();
  return Value::integer(static_cast<std::int64_t>(size));
}

template <int index>
Value end_item(const Call& c) {
  return item(c.self.is(Kind::list) ? c.self : Value(c.budget.iterate(c.self)), Value::integer(index), c.budget);
}

Value reverse(const Call& c) {
  if (c.self.is(Kind::string)) return slice(c.self, Value::none(), Value::none(), Value::integer(-1), c.budget);
  const List items = c.budget.iterate(c.self);
  return Value(List(items.rbegin(), items.rend()), Kind::generator);
}

/// The items that pass a test, or that fail it. `by_member`, the test sees the member that the first argument names.
template <bool passing, bool by_member>
Value select(const Call& c) {
  const Value path = by_member ? c[0] : Value();
  const Value& name = c[by_member ? 1 : 0];
  List kept;
  for (const Value& each : c.self.truthy() ? c.budget.iterate(c.self) : List()) {
    Value verdict = follow(each, path, c.budget);
    if (!name.is_absent()) {
      verdict = supported(find_test(name.as_string()), "test", name.as_string())(verdict, c.rest, c.budget);
    }
    if (verdict.truthy() == passing) kept.push_back(each);
  }
  return Value(std::move(kept), Kind::generator);
}

Value map(const Call& c) {
  const Value options(c.rest.named), path = options["attribute"], fallback = options["default"];
  require<InputError>(!c[0].is_absent() || !path.is_absent(), "map needs a filter or an attribute");
  // Each such name would be a level of recursion.
  require<InputError>(c[0].str() != "map", "map of map is not supported");
  List mapped;
  for (const Value& each : c.self.truthy() ? c.budget.iterate(c.self) : List()) {
    if (c[0].is_absent()) {
      const Value member = follow(each, path, c.budget);
      mapped.push_back(member.is(Kind::undefined) && !fallback.is_absent() ? fallback : member);
    } else {
      mapped.push_back(supported(find_filter(c[0].as_string()), "filter", c[0].as_string())(each, c.rest, c.budget));
    }
  }
  return Value(std::move(mapped), Kind::generator);
}

}  // namespace

std::span<const Builtin> list_filters() {
  static const std::vector<Builtin> filters{
      {"count", {}, length, glances},
      {"dictsort", {"case_sensitive", "by", "reverse"}, dictsort},
      {"first", {}, end_item<0>, glances},
      {"items",
       {},
       [](const Call& c) { return Value(c.self.is(Kind::undefined) ? List() : pairs(c.self), Kind::generator); }},
      {"join", {"d", "attribute"}, join_items},
      {"last", {}, end_item<-1>, glances},
      {"length", {}, length, glances},
      {"list", {}, [](const Call& c) { return Value(c.budget.iterate(c.self)); }, glances},
      {"map", {"filter"}, map, variadic | glances},
      {"max", {"case_sensitive", "attribute"}, extreme<true>},
      {"min", {"case_sensitive", "attribute"}, extreme<false>},
      {"reject", {"test"}, select<false, false>, variadic | glances},
      {"rejectattr", {"attribute", "test"}, select<false, true>, variadic | glances},
      {"reverse", {}, reverse, glances},
      {"select", {"test"}, select<true, false>, variadic | glances},
      {"selectattr", {"attribute", "test"}, select<true, true>, variadic | glances},
      {"sort", {"reverse", "case_sensitive", "attribute"}, sort},
      {"sum", {"attribute", "start"}, sum},
      {"unique", {"case_sensitive", "attribute"}, unique},
  };
  return filters;
}

}  // namespace pb::lm::jinja
