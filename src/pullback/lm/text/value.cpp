#include <pullback/lm/text/strings.h>
#include <pullback/lm/text/value.h>

#include <algorithm>
#include <array>
#include <bit>
#include <map>

namespace pb::lm::jinja {

constexpr char integer_key = '\xFF';

struct Value::Data {
  std::string string;
  List items;
  Members members;
  std::size_t bytes = 0;
  int depth = 0;

  void count(const Value& part) {
    bytes += part.bytes() + 1;
    depth = std::max(depth, (part.data_ ? part.data_->depth : 0) + 1);
    require<InputError>(depth <= max_depth, "values are nested more than ", max_depth, " deep");
    check_size(bytes, items.size() + members.size());
  }
};

void check_size(std::size_t bytes, std::size_t items) {
  require<InputError>(bytes <= max_bytes, "a text or a value is larger than ", max_bytes >> 20, " MiB");
  require<InputError>(items <= max_items, "a list has more than ", max_items, " items");
}

Value::Value(std::string string, Kind kind) : kind_(kind) {
  check_size(string.size());
  auto data = std::make_shared<Data>();
  data->bytes = string.size();
  data->string = std::move(string);
  data_ = std::move(data);
}

Value::Value(List items, Kind kind) : kind_(kind) {
  auto data = std::make_shared<Data>();
  data->items = std::move(items);
  for (const Value& item : data->items) data->count(item);
  data_ = std::move(data);
}

Value::Value(Members members) : kind_(Kind::object) {
  auto data = std::make_shared<Data>();
  std::map<std::string_view, std::size_t> places;
  data->members.reserve(members.size());
  for (auto& [key, value] : members) {
    data->bytes += key.size();
    data->count(value);
    const auto [place, fresh] = places.emplace(key, data->members.size());
    if (fresh) data->members.emplace_back(key, Value());
    data->members[place->second].second = std::move(value);
  }
  data_ = std::move(data);
}

Value Value::real(double value) { return {Kind::real, std::bit_cast<std::int64_t>(value)}; }

void Value::expect(bool ok, const char* what) const {
  if (!ok) fail<InputError>("expected ", what, ", got ", description());
}

std::int64_t Value::as_integer() const {
  expect(is_integral(), "an integer");
  return bits_;
}

double Value::as_real() const {
  expect(is_number(), "a number");
  return is(Kind::real) ? std::bit_cast<double>(bits_) : static_cast<double>(bits_);
}

const std::string& Value::as_string() const {
  expect(is(Kind::string), "a string");
  return data_->string;
}

const List& Value::as_list() const {
  expect(is_sequence(), "a list");
  return data_->items;
}

const Members& Value::as_object() const {
  expect(is(Kind::object), "an object");
  return data_->members;
}

std::size_t Value::as_handle() const {
  expect(is_handle(), "a namespace");
  return bits_;
}

std::string Value::as_key() const { return is(Kind::integer) ? integer_key + str() : as_string(); }

Value Value::of_key(const std::string& key) {
  return key.starts_with(integer_key) ? integer(std::strtoll(key.c_str() + 1, nullptr, 10)) : Value(key);
}

Value Value::as_markup() const {
  expect(is(Kind::string), "a string");
  Value marked = *this;
  marked.bits_ = 1;
  return marked;
}

Value Value::operator[](std::string_view key) const {
  if (is(Kind::object)) {
    for (const auto& [name, value] : data_->members) {
      if (name == key) return value;
    }
  }
  return {};
}

List Value::iterate() const {
  List items;
  if (is(Kind::object)) {
    for (const auto& member : data_->members) items.push_back(of_key(member.first));
  } else if (is(Kind::string)) {
    check_size(0, count_chars(data_->string));
    for (std::string_view rest = data_->string; !rest.empty();) items.emplace_back(std::string(take_char(rest)));
  } else if (!is(Kind::undefined)) {
    items = as_list();
  }
  return items;
}

bool Value::truthy() const {
  if (is_number()) return as_real() != 0;
  if (is(Kind::generator) || is_handle()) return true;
  return !is_absent() && data_->bytes > 0;
}

bool Value::operator==(const Value& other) const {
  if (is_integral() && other.is_integral()) return bits_ == other.bits_;
  if (is_number() && other.is_number()) return as_real() == other.as_real();
  if (kind_ != other.kind_) return false;
  if (is_absent() || is_handle()) return bits_ == other.bits_;
  if (!is(Kind::object)) return data_->string == other.data_->string && data_->items == other.data_->items;
  if (data_->members.size() != other.data_->members.size()) return false;
  if (bytes() < other.bytes()) return other == *this;  // so that the smaller one bounds the work
  std::map<std::string_view, const Value*> theirs;
  for (const auto& [key, value] : other.data_->members) theirs.emplace(key, &value);
  return std::ranges::all_of(data_->members, [&](const auto& member) {
    const auto found = theirs.find(member.first);
    return found != theirs.end() && *found->second == member.second;
  });
}

std::string Value::str() const {
  std::string parts;
  switch (kind_) {
    case Kind::undefined: return {};
    case Kind::none: return "None";
    case Kind::boolean: return bits_ != 0 ? "True" : "False";
    case Kind::integer: return std::to_string(bits_);
    case Kind::real: return spell_real(as_real());
    case Kind::digits:
    case Kind::string: return data_->string;
    case Kind::list:
    case Kind::tuple:
      for (const Value& item : data_->items) parts += (parts.empty() ? "" : ", ") + item.repr();
      return is(Kind::list) ? '[' + parts + ']' : '(' + parts + (data_->items.size() == 1 ? ",)" : ")");
    case Kind::object:
      for (const auto& [key, value] : data_->members) {
        parts += text(parts.empty() ? "" : ", ", of_key(key).repr(), ": ", value.repr());
      }
      return '{' + parts + '}';
    default: fail<InputError>("printing ", description(), " is not supported");
  }
}

std::string Value::repr() const {
  if (is_markup()) return "Markup(" + quote(as_string()) + ')';
  return is(Kind::string) ? quote(as_string()) : is(Kind::undefined) ? "Undefined" : str();
}

std::string Value::description() const {
  constexpr std::array names{"nothing",        "null",      "a boolean",   "a number", "a number",
                             "a huge integer", "a string",  "a list",      "a tuple",  "a range or a view",
                             "a generator",    "an object", "a namespace", "a loop",   "a function"};
  return is(Kind::undefined) && data_ ? "the undefined " + excerpt(data_->string) : names[static_cast<int>(kind_)];
}

std::size_t Value::bytes() const { return data_ ? data_->bytes : 1; }

}  // namespace pb::lm::jinja
