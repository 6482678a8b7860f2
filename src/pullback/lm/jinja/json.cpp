#include <pullback/lm/jinja/json.h>
#include <pullback/lm/jinja/strings.h>
#include <pullback/lm/json_text.h>

#include <cmath>
#include <nlohmann/json.hpp>

namespace pb::lm::jinja {
namespace {

/// Receives the events of nlohmann's parser.
class Builder {
 public:
  explicit Builder(std::string_view source) : source_(source) {}

  Value result;

  bool null() { return add(Value::none()); }
  bool boolean(bool value) { return add(Value::boolean(value)); }
  bool number_integer(std::int64_t value) { return add(Value::integer(value)); }
  bool number_unsigned(std::uint64_t value) {
    return std::in_range<std::int64_t>(value) ? number_integer(static_cast<std::int64_t>(value))
                                              : add(Value(std::to_string(value), Kind::digits));
  }
  bool number_float(double value, const std::string& spelling) {
    const bool whole = spelling.find_first_not_of("-0123456789") == std::string::npos;
    return add(whole ? Value(spelling, Kind::digits) : Value::real(value));
  }
  bool string(const std::string& value) { return add(Value(value)); }
  bool binary(const nlohmann::json::binary_t& /*value*/) { return false; }
  bool key(const std::string& name) {
    open_.back().members.emplace_back(name, Value());
    return true;
  }
  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }
  bool end_object() { return close(Value(std::move(open_.back().members))); }
  bool end_array() { return close(Value(std::move(open_.back().items))); }

  bool parse_error(std::size_t position, const std::string& /*token*/, const std::exception& error) const {
    fail<InputError>(json_fault(source_, position, error.what()));
  }

 private:
  struct Open {
    List items;
    Members members;
  };

  bool open() {
    require<InputError>(open_.size() < max_depth, "values are nested more than ", max_depth, " deep");
    open_.emplace_back();
    return true;
  }
  bool close(Value value) {
    open_.pop_back();
    return add(std::move(value));
  }
  bool add(Value value) {
    check_size(0, ++count_);
    if (open_.empty()) {
      result = std::move(value);
    } else if (open_.back().members.empty()) {
      open_.back().items.push_back(std::move(value));
    } else {
      open_.back().members.back().second = std::move(value);
    }
    return true;
  }

  std::string_view source_;
  std::vector<Open> open_;
  std::size_t count_ = 0;
};

void dump_string(std::string& out, std::string_view string) {
  constexpr std::string_view special = "\"\\\b\f\n\r\t", letters = "\"\\bfnrt", hex = "0123456789abcdef";
  out += '"';
  for (const char c : string) {
    if (const std::size_t at = special.find(c); at != special.npos) {
      out += {'\\', letters[at]};
    } else if (static_cast<unsigned char>(c) < ' ') {
      out += {'\\', 'u', '0', '0', hex[c >> 4], hex[c & 15]};
    } else {
      out += c;
    }
  }
  out += '"';
}

void dump(std::string& out, const Value& value, std::optional<std::size_t> indent, std::size_t level) {
  bool empty = true;
  const auto new_line = [&](std::size_t depth) {
    if (indent) out.append("\n").append(std::min(*indent * depth, max_bytes), ' ');
    check_size(out.size());
  };
  const auto next_item = [&] {
    if (!std::exchange(empty, false)) out += indent ? "," : ", ";
    new_line(level + 1);
  };
  if (value.is(Kind::object)) {
    out += '{';
    for (const auto& [key, member] : value.as_object()) {
      next_item();
      dump_string(out, key);
      dump(out += ": ", member, indent, level + 1);
    }
    if (!empty) new_line(level);
    out += '}';
  } else if (value.is(Kind::list) || value.is(Kind::tuple)) {
    out += '[';
    for (const Value& item : value.as_list()) {
      next_item();
      dump(out, item, indent, level + 1);
    }
    if (!empty) new_line(level);
    out += ']';
  } else if (value.is(Kind::string)) {
    dump_string(out, value.as_string());
  } else if (value.is(Kind::none) || value.is(Kind::boolean)) {
    out += value.is(Kind::none) ? "null" : value.truthy() ? "true" : "false";
  } else if (value.is(Kind::digits) || (value.is_number() && std::isfinite(value.as_real()))) {
    out += value.str();
  } else {
    fail<InputError>(value.description(), " cannot be written as JSON");
  }
}

}  // namespace

Value parse_json(std::string_view json) {
  require<InputError>(json.size() <= max_bytes, "it is longer than ", max_bytes >> 20, " MiB");
  Builder builder(json);
  nlohmann::json::sax_parse(json.data(), json.data() + json.size(), &builder);
  return builder.result;
}

Value in_any_case(const Value& object, std::string_view name) {
  Value exact = object[name];
  if (!exact.is_absent() || !object.is(Kind::object)) return exact;
  for (const auto& [key, value] : object.as_object()) {
    if (ascii_lower(key) == name && !value.is_absent()) return value;
  }
  return exact;
}

std::string dump_json(const Value& value, std::optional<std::size_t> indent) {
  std::string out;
  dump(out, value, indent, 0);
  return out;
}

}  // namespace pb::lm::jinja
