#include <pullback/autograd/tape.h>
#include <pullback/nn/module.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/copy.h>

#include <unordered_set>

namespace pb {

NamedTensors Module::tensors(bool with_buffers) const {
  NamedTensors all;
  std::unordered_set<const void*> seen;
  visit("", [&](const std::string& name, const Member& member) {
    if ((member.is_buffer && !with_buffers) || !seen.insert(&member.tensor.self()).second) return;
    require(all.emplace(name, member.tensor).second, "module: two tensors are named ", name);
  });
  return all;
}

NamedTensors Module::parameters() const { return tensors(false); }

NamedTensors Module::state() const { return tensors(true); }

Index Module::parameter_count() const {
  Index count = 0;
  for (const auto& [name, parameter] : parameters()) count += parameter.numel();
  return count;
}

void Module::set_frozen(bool frozen) const {
  for (const auto& [name, parameter] : parameters()) parameter.set_wants_grad(!frozen);
}

void Module::set_training(bool training) const {
  shared_->training = training;
  for (const Member& member : members_) {
    if (member.child) member.child->set_training(training);
  }
}

std::vector<const Module*> Module::modules() const {
  std::vector<const Module*> all{this};
  for (const Member& member : members_) {
    if (member.child) std::ranges::copy(member.child->modules(), std::back_inserter(all));
  }
  return all;
}

void Module::save(const std::filesystem::path& file) const { save_safetensors(file, state()); }

LoadResult Module::load(const std::filesystem::path& file, const LoadOptions& options) const {
  return load_state(state(), file, options);
}

LoadResult Module::copy_from(const NamedTensors& source, const LoadOptions& options) const {
  return copy_state(state(), source, options);
}

LoadResult Module::copy_from(const Module& source, const LoadOptions& options) const {
  return copy_from(source.state(), options);
}

void Module::blend_from(const Module& source, double rate) const {
  require(rate >= 0 && rate <= 1, "blend_from: rate must be between 0 and 1, got ", rate);
  const NamedTensors own = state();
  NamedTensors blended = source.state(), averages;
  detail::match_state(own, blended, {}, "blend_from");
  const Untaped untaped;
  for (const auto& [name, tensor] : own) {
    if (!is_float(tensor.dtype()) || rate == 1) continue;
    const TensorOptions wide_options = tensor.options(widened(tensor.dtype()));
    Tensor start = to(tensor, wide_options);
    if (const auto kept = shared_->averages.find(name); kept != shared_->averages.end()) {
      // An average that no longer rounds to its tensor was overtaken by another write.
      start = where(to(kept->second, tensor.dtype()) == tensor, kept->second, start);
    }
    blended[name] = start + rate * (to(blended[name], wide_options) - start);
    if (tensor.dtype() != wide_options.dtype) averages[name] = blended[name];
  }
  for (const auto& [name, tensor] : own) assign(tensor, blended[name]);
  shared_->averages = std::move(averages);
}

Tensor Module::parameter(std::string name, Tensor value) {
  declare({std::move(name), value.set_wants_grad(), nullptr});
  return marked(std::move(value));
}

Tensor Module::buffer(std::string name, Tensor value) {
  declare({std::move(name), value.set_wants_grad(false), nullptr, true});
  return marked(std::move(value));
}

Tensor Module::optional_parameter(std::string name, Tensor value) {
  return value.defined() ? parameter(std::move(name), std::move(value)) : marked({});
}

Tensor Module::marked(Tensor handle) {
  handle.mark_.set();
  return handle;
}

void Module::declare(Member member) {
  require(!member.name.empty(), "module: a parameter, a buffer or a child needs a name");
  require(member.tensor.defined() || member.child, "module: the child ", member.name, " is null");
  require(std::ranges::find(members_, member.name, &Member::name) == members_.end(), "module: the name ", member.name,
          " is declared twice");
  member.child ? membership_.add(member.child->membership_) : membership_.add(member.name, member.tensor);
  members_.push_back(std::move(member));
}

void Module::visit(const std::string& prefix, const std::function<void(const std::string&, const Member&)>& f) const {
  for (const Member& member : members_) {
    if (member.child) {
      member.child->visit(text(prefix, member.name, '.'), f);
    } else {
      f(prefix + member.name, member);
    }
  }
}

}  // namespace pb
