// Building an op's table, and reaching its fields through it.
#include <pullback/core/op.h>

#include <charconv>

namespace pb {
namespace {

template <class T>
T& member_at(void* object, const FieldDef& def) {
  return *reinterpret_cast<T*>(static_cast<std::byte*>(object) + def.offset);
}

bool is_settable(const FieldDef& def) { return def.role == Role::input || def.has(Flag::held); }

}  // namespace

namespace detail {

std::string OpBuilder::next_name() {
  names_.remove_prefix(names_.find_first_not_of(", "));
  const std::string_view name = names_.substr(0, names_.find_first_of(", "));
  names_.remove_prefix(name.size());
  return std::string(name);
}

std::ptrdiff_t OpBuilder::offset_of(const void* member) const {
  return static_cast<const std::byte*>(member) - static_cast<const std::byte*>(op_);
}

void OpBuilder::add_field(const void* member, const FieldSpec& spec, bool is_list) {
  def_.fields.push_back({spec, next_name(), Pattern(spec.pattern), offset_of(member), is_list});
}

void OpBuilder::add_attr(const void* member, AttrDef::Kind kind, std::span<const char* const> choices) {
  def_.attrs.push_back({next_name(), kind, offset_of(member), {choices.begin(), choices.end()}});
}

void OpBuilder::link() {
  auto& fields = def_.fields;
  for (FieldDef& field : fields) {
    for (const FieldDef& input : fields) {
      require(!field.has(Flag::cheap) || input.role != Role::input || input.has(Flag::saved), def_.name, ": ",
              field.name, " is `cheap`, so ", input.name, " must be `saved`");
    }
    if (*field.link == '\0') continue;
    const auto input =
        std::find_if(fields.begin(), fields.end(), [&](const FieldDef& f) { return f.name == field.link; });
    require(input != fields.end() && input->role == Role::input && !input->is_list, def_.name, ": ", field.name,
            " refers to ", field.link, ", which is not one of its inputs");
    field.linked = static_cast<int>(input - fields.begin());
    if (field.has(Flag::view_of) || field.has(Flag::reused)) input->add(Flag::strided);
  }
}

}  // namespace detail

bool OpDef::differentiable() const {
  const auto any = [&](Role role) {
    return std::any_of(fields.begin(), fields.end(),
                       [&](const FieldDef& f) { return f.role == role && f.differentiable(); });
  };
  return any(Role::input) && any(Role::output);
}

std::vector<FieldRef> OpRef::fields() const {
  std::vector<FieldRef> all;
  all.reserve(def_->fields.size());
  for (const FieldDef& def : def_->fields) {
    if (!def.is_list) {
      all.push_back({&member_at<Field>(object_, def), &def, -1});
      continue;
    }
    int item = 0;
    for (Field& field : member_at<std::vector<Field>>(object_, def)) all.push_back({&field, &def, item++});
  }
  return all;
}

Field& OpRef::field(int index) const {
  return member_at<Field>(object_, def_->fields[static_cast<std::size_t>(index)]);
}

NamedTensors OpRef::tensors(Role role) const {
  NamedTensors named;
  for (const FieldRef& field : fields()) {
    if (field.def->role == role && field->defined()) named.emplace(field.name(), *field);
  }
  return named;
}

void OpRef::set(std::string_view name, Tensor tensor) const {
  constexpr std::size_t longest_list = 1 << 16;
  for (const FieldDef& def : def_->fields) {
    if (!is_settable(def)) continue;
    if (!def.is_list && name == def.name) return member_at<Field>(object_, def).set(std::move(tensor));
    if (!def.is_list || !name.starts_with(def.name + '.')) continue;
    std::size_t item = 0;
    const auto [end, status] = std::from_chars(name.begin() + def.name.size() + 1, name.end(), item);
    if (status != std::errc{} || end != name.end() || item >= longest_list) continue;
    auto& list = member_at<std::vector<Field>>(object_, def);
    if (item >= list.size()) list.resize(item + 1);
    return list[item].set(std::move(tensor));
  }
  std::vector<std::string> valid;
  for (const FieldDef& def : def_->fields) {
    if (is_settable(def)) valid.push_back(def.is_list ? def.name + ".N" : def.name);
  }
  fail<InputError>(def_->name, ": there is no input \"", name, "\"; the inputs are ", comma_separated(valid));
}

}  // namespace pb
