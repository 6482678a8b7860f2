// Models as trees of named parameters.
#pragma once

#include <pullback/autograd/observer.h>

#include <filesystem>

namespace pb {

/// A module inside another. Calling it opens a `NameScope`, so that errors and observers know where an op belongs.
template <class M>
class Child {
 public:
  /// An absent child.
  Child() = default;
  Child(std::string name, std::shared_ptr<M> module) : name_(std::move(name)), module_(std::move(module)) {}

  template <class... Arguments>
  decltype(auto) operator()(Arguments&&... arguments) const {
    const NameScope scope(name_);
    return (*module_)(std::forward<Arguments>(arguments)...);
  }
  M& operator*() const { return *module_; }
  M* operator->() const { return module_.get(); }
  explicit operator bool() const { return module_ != nullptr; }

 private:
  std::string name_;
  std::shared_ptr<M> module_;
};

/// The base of every layer and model. Like a tensor it is a handle: a copy shares the parameters.
///
///   struct Mlp : Module {
///     Child<Linear> up = child("up", Linear(4, 16)), down = child("down", Linear(16, 1));
///     Tensor operator()(const Tensor& x) const { return down(relu(up(x))); }
///   };
class Module {
 public:
  /// Every parameter by its dotted name, frozen ones too. A tied one appears once, under the name declared first.
  NamedTensors parameters() const;
  /// The number of elements in `parameters()`.
  Index parameter_count() const;
  /// Frozen parameters want no gradient, so no optimiser moves them.
  void set_frozen(bool frozen = true) const;

  /// Writes `parameters()` as a safetensors file.
  void save(const std::filesystem::path& file) const;
  /// Converts to each parameter's dtype and device. If a name or a shape is wrong, it throws and changes nothing.
  void load(const std::filesystem::path& file) const;

 protected:
  /// Declares `value` a parameter that wants a gradient, and returns it. To tie weights, declare one tensor twice.
  Tensor parameter(std::string name, Tensor value);

  template <class M>
  Child<M> child(std::string name, std::shared_ptr<M> module) {
    declare({name, {}, module});
    return {std::move(name), std::move(module)};
  }
  template <class M>
  Child<M> child(std::string name, M module) {
    return child(std::move(name), std::make_shared<M>(std::move(module)));
  }

 private:
  /// A parameter or a child.
  struct Member {
    std::string name;
    Tensor parameter;
    std::shared_ptr<const Module> child;
  };
  void declare(Member member);
  void visit(const std::string& prefix, const std::function<void(const std::string&, const Tensor&)>& f) const;

  std::vector<Member> members_;
};

}  // namespace pb
