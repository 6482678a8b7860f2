#include "describe.h"

#include <nlohmann/json.hpp>

#include "saved.h"

namespace pb::c_api {
namespace {

using Json = nlohmann::ordered_json;

Json describe_field(const FieldDef& field) {
  const auto link = [&](Flag flag) { return field.has(flag) ? Json(field.link) : Json(); };
  return {{"name", field.name},
          {"pattern", field.pattern},
          {"dtype", field.has(Flag::fixed_dtype) ? Json(text(field.dtype)) : Json()},
          {"list", field.is_list},
          {"optional", field.has(Flag::optional)},
          {"differentiable", field.differentiable()},
          {"frozen", field.has(Flag::frozen)},
          {"mutated", field.has(Flag::mutated)},
          {"held", field.has(Flag::held)},
          {"wide", field.has(Flag::wide)},
          {"saved", field.has(Flag::saved) || field.role == Role::aux},
          {"saved_for", link(Flag::saved_for)},
          {"view_of", link(Flag::view_of)},
          {"in_place_of", link(Flag::reused)}};
}

const char* type_of(const AttrDef& attr) {
  using enum AttrDef::Kind;
  switch (attr.kind) {
    case boolean: return "bool";
    case int32:
    case integer: return "int";
    case real: return "float";
    case optional_real: return "optional_float";
    case string: return "string";
    case shape:
    case integers: return "ints";
    case choice: break;
  }
  return "choice";
}

}  // namespace

std::string describe(const OpDef& def) {
  Json op{{"name", def.name}, {"differentiable", def.differentiable()}, {"composes_higher", composes_higher(def)}};
  constexpr std::array roles{"inputs", "outputs", "aux"};
  for (const char* role : roles) op[role] = Json::array();
  for (const FieldDef& field : def.fields)
    op[roles[static_cast<std::size_t>(field.role)]].push_back(describe_field(field));

  const Json defaults = Json::parse(AnyOp(def).attrs());
  op["attrs"] = Json::array();
  for (const AttrDef& attr : def.attrs) {
    Json one{{"name", attr.name}, {"type", type_of(attr)}, {"default", defaults.at(attr.name)}};
    if (attr.kind == AttrDef::Kind::choice) one["choices"] = attr.choices;
    op["attrs"].push_back(std::move(one));
  }
  return op.dump();
}

}  // namespace pb::c_api
