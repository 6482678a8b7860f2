#include <pullback/core/registry.h>

namespace pb {

void Registry::add(const OpDef& def) {
  require(ops_.try_emplace(def.name, &def).first->second->is(def), "registry: two ops are called \"", def.name,
          "\"; rename one of them");
}

const OpDef& Registry::at(std::string_view name) const {
  if (const auto found = ops_.find(name); found != ops_.end()) return *found->second;
  std::vector<const char*> names;
  for (const OpDef* def : ops()) names.push_back(def->name);
  fail<InputError>("there is no op \"", name, "\"; the ops are ", comma_separated(names));
}

std::vector<const OpDef*> Registry::ops() const {
  std::vector<const OpDef*> all;
  all.reserve(ops_.size());
  for (const auto& [name, def] : ops_) all.push_back(def);
  return all;
}

}  // namespace pb
