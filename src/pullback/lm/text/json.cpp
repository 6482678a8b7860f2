#include <pullback/lm/text/json.h>
#include <pullback/lm/text/strings.h>

#include <cmath>
#include <nlohmann/json.hpp>

namespace pb::lm::jinja {
namespace {

void dump_string(std::string& out, const std::string& string) {
  out += nlohmann::json(string).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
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
