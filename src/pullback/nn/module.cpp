#include <pullback/nn/module.h>
#include <pullback/nn/state.h>

#include <unordered_set>

namespace pb {

NamedTensors Module::parameters() const {
  NamedTensors all;
  std::unordered_set<const void*> seen;
  visit("", [&](const std::string& name, const Tensor& parameter) {
    if (!seen.insert(&parameter.self()).second) return;
    require(all.emplace(name, parameter).second, "module: two parameters are named ", name);
  });
  return all;
}

Index Module::parameter_count() const {
  Index count = 0;
  for (const auto& [name, parameter] : parameters()) count += parameter.numel();
  return count;
}

void Module::set_frozen(bool frozen) const {
  visit("", [&](const std::string& /*name*/, const Tensor& parameter) { parameter.set_wants_grad(!frozen); });
}

void Module::save(const std::filesystem::path& file) const { save_safetensors(file, parameters()); }

void Module::load(const std::filesystem::path& file) const { load_state(parameters(), file); }

Tensor Module::parameter(std::string name, Tensor value) {
  declare({std::move(name), value.set_wants_grad(), nullptr});
  return value;
}

void Module::declare(Member member) {
  require(!member.name.empty(), "module: a parameter or a child needs a name");
  require(member.parameter.defined() || member.child, "module: the child ", member.name, " is null");
  require(std::ranges::find(members_, member.name, &Member::name) == members_.end(), "module: the name ", member.name,
          " is declared twice");
  members_.push_back(std::move(member));
}

void Module::visit(const std::string& prefix, const std::function<void(const std::string&, const Tensor&)>& f) const {
  for (const Member& member : members_) {
    if (member.child) {
      member.child->visit(text(prefix, member.name, '.'), f);
    } else {
      f(prefix + member.name, member.parameter);
    }
  }
}

}  // namespace pb
