// An op's attributes, to and from JSON.
#include <pullback/core/op_def.h>

#include <cmath>
#include <nlohmann/json.hpp>

namespace pb {
namespace {

using Json = nlohmann::ordered_json;
using enum AttrDef::Kind;

template <class T>
T& value_of(OpRef op, const AttrDef& attr) {
  return *reinterpret_cast<T*>(static_cast<std::byte*>(op.object()) + attr.offset);
}

const AttrDef& find_attr(const OpDef& def, std::string_view name) {
  std::vector<std::string_view> valid;
  for (const AttrDef& attr : def.attrs) {
    if (attr.name == name) return attr;
    valid.emplace_back(attr.name);
  }
  fail<InputError>(def.name, ": there is no attribute \"", name, "\"; ",
                   valid.empty() ? "the op has none" : "the attributes are " + comma_separated(valid));
}

template <class T>
bool is_whole(const Json& value) {
  if (value.is_number_unsigned()) return std::in_range<T>(value.get<std::uint64_t>());
  return value.is_number_integer() && std::in_range<T>(value.get<Index>());
}

// JSON has no infinities or NaN, so they travel as the strings "inf", "-inf" and "nan".
Json from_real(double value) {
  return std::isfinite(value) ? Json(value) : Json(std::isnan(value) ? "nan" : text(value));
}

std::optional<double> to_real(const Json& value) {
  if (value.is_number()) return value.get<double>();
  if (value == "inf" || value == "-inf" || value == "nan") return std::stod(value.get<std::string>());
  return std::nullopt;
}

void write(OpRef op, const AttrDef& attr, const Json& value) {
  const auto expect = [&](bool ok, const std::string& what) {
    if (ok) return;
    const std::string got = value.dump(-1, ' ', false, Json::error_handler_t::replace);
    fail<InputError>(op.def().name, ": ", attr.name, " must be ", what, ", got ", got.substr(0, 80));
  };
  switch (attr.kind) {
    case boolean:
      expect(value.is_boolean(), "true or false");
      value_of<bool>(op, attr) = value.get<bool>();
      break;
    case int32:
      expect(is_whole<int>(value), "a 32-bit integer");
      value_of<int>(op, attr) = value.get<int>();
      break;
    case integer:
      expect(is_whole<Index>(value), "an integer");
      value_of<Index>(op, attr) = value.get<Index>();
      break;
    case real:
      expect(to_real(value).has_value(), "a number");
      value_of<double>(op, attr) = to_real(value).value_or(0);
      break;
    case optional_real:
      expect(value.is_null() || to_real(value), "a number or null");
      value_of<std::optional<double>>(op, attr) = to_real(value);
      break;
    case string:
      expect(value.is_string(), "a string");
      value_of<std::string>(op, attr) = value.get<std::string>();
      break;
    case integers:
      expect(value.is_array() && std::all_of(value.begin(), value.end(), is_whole<Index>), "a list of integers");
      value_of<std::vector<Index>>(op, attr) = value.get<std::vector<Index>>();
      break;
    case shape:
      expect(value.is_array() && value.size() <= max_rank && std::all_of(value.begin(), value.end(), is_whole<Index>),
             text("a list of at most ", max_rank, " integers"));
      value_of<Shape>(op, attr) = Shape(value.get<std::vector<Index>>());
      break;
    case choice: {
      const auto found =
          std::find_if(attr.choices.begin(), attr.choices.end(), [&](const char* c) { return value == c; });
      expect(found != attr.choices.end(), "one of " + comma_separated(attr.choices));
      value_of<std::uint8_t>(op, attr) = static_cast<std::uint8_t>(found - attr.choices.begin());
    }
  }
}

Json read(OpRef op, const AttrDef& attr) {
  switch (attr.kind) {
    case boolean: return value_of<bool>(op, attr);
    case int32: return value_of<int>(op, attr);
    case integer: return value_of<Index>(op, attr);
    case real: return from_real(value_of<double>(op, attr));
    case optional_real: {
      const auto& value = value_of<std::optional<double>>(op, attr);
      return value ? from_real(*value) : Json();
    }
    case string: return value_of<std::string>(op, attr);
    case integers: return value_of<std::vector<Index>>(op, attr);
    case shape: return std::vector(value_of<Shape>(op, attr).begin(), value_of<Shape>(op, attr).end());
    case choice: break;
  }
  return attr.choices.at(value_of<std::uint8_t>(op, attr));
}

/// Discarded if the text is not JSON, or is nested deeper than any attribute.
Json parse(std::string_view json) {
  bool too_deep = false;
  const auto within_depth = [&](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    too_deep |= depth > 8;
    return !too_deep;
  };
  const Json parsed = Json::parse(json, within_depth, false);
  return too_deep ? Json(Json::value_t::discarded) : parsed;
}

}  // namespace

void OpRef::set_attrs(std::string_view json) const {
  const Json attrs = parse(json);
  require<InputError>(attrs.is_object(), def_->name, ": the attributes must be a JSON object, got ",
                      json.substr(0, 80));
  for (const auto& [name, value] : attrs.items()) write(*this, find_attr(*def_, name), value);
}

void OpRef::set_attr(std::string_view name, std::string_view word) const {
  const AttrDef& attr = find_attr(*def_, name);
  std::string json(word);
  if (attr.kind == shape || attr.kind == integers) {
    std::replace(json.begin(), json.end(), 'x', ',');
    json = '[' + json + ']';
  }
  const Json value = parse(json);
  write(*this, attr, value.is_discarded() || attr.kind == string ? Json(word) : value);
}

std::size_t OpRef::attrs_hash() const {
  std::size_t hash = 0;
  const auto mix = [&]<class T>(const T& value) { hash = hash * 1000003 + std::hash<T>{}(value); };
  for (const AttrDef& attr : def_->attrs) {
    switch (attr.kind) {
      case boolean:
      case choice: mix(value_of<std::uint8_t>(*this, attr)); break;
      case int32: mix(value_of<int>(*this, attr)); break;
      case integer: mix(value_of<Index>(*this, attr)); break;
      case real: mix(value_of<double>(*this, attr)); break;
      case optional_real: mix(value_of<std::optional<double>>(*this, attr)); break;
      case string: mix(value_of<std::string>(*this, attr)); break;
      case shape: std::ranges::for_each(value_of<Shape>(*this, attr), mix); break;
      case integers: std::ranges::for_each(value_of<std::vector<Index>>(*this, attr), mix);
    }
  }
  return hash;
}

std::string OpRef::attrs() const {
  Json all = Json::object();
  for (const AttrDef& attr : def_->attrs) all[attr.name] = read(*this, attr);
  return all.dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace pb
