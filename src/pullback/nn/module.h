// Models as trees of named parameters.
#pragma once

#include <pullback/autograd/observer.h>
#include <pullback/nn/membership.h>
#include <pullback/nn/state.h>

#include <filesystem>

namespace pb {

class Module;

/// A layer's first argument: a tensor, with the line of the call, which the layer's errors then name.
struct Located : Tensor {  // NOLINT(bugprone-exception-escape): as Tensor's assignment
  // NOLINTNEXTLINE(google-explicit-constructor)
  Located(const Tensor& tensor, Location where = {}) : Tensor(tensor), where(where) {}
  Location where;
};

namespace detail {
/// Whether the first of these arguments of an `M` becomes a `Located`. No template deduces a type from the braces.
template <class M, class... Arguments>
inline constexpr bool takes_located = false;
template <class M, std::convertible_to<Tensor> First, class... Rest>
inline constexpr bool takes_located<M, First, Rest...> =
    requires(M& module, Tensor x, Rest... rest) { module({x, Location()}, std::forward<Rest>(rest)...); };
}  // namespace detail

/// A module inside another. Calling it opens a `NameScope`, so that errors and observers know where an op belongs.
template <class M>
class Child {
 public:
  /// An absent child.
  Child() = default;
  Child(std::string name, std::shared_ptr<M> module) : name_(std::move(name)), module_(std::move(module)) {}
  Child(const Child& other) = default;
  Child(Child&& other) noexcept = default;
  /// Replacing a child that a module has declared is an error.
  Child& operator=(const Child& other) { return rebind(other); }        // NOLINT(bugprone-unhandled-self-assignment)
  Child& operator=(Child&& other) { return rebind(std::move(other)); }  // NOLINT(*-exception-escape, *-noexcept-move-*)

  template <class... Arguments>
    requires(!detail::takes_located<M, Arguments...>)
  decltype(auto) operator()(Arguments&&... arguments) const {
    const NameScope scope(name_);
    return (*module_)(std::forward<Arguments>(arguments)...);
  }
  template <class... Rest>
    requires detail::takes_located<M, Tensor, Rest...>
  decltype(auto) operator()(const Located& x, Rest&&... rest) const {
    const NameScope scope(name_);
    return (*module_)(x, std::forward<Rest>(rest)...);
  }
  M& operator*() const { return *module_; }
  M* operator->() const { return module_.get(); }
  explicit operator bool() const { return module_ != nullptr; }

 private:
  friend class Module;

  template <class Other>
  Child& rebind(Other&& other) {
    require(!mark_.forbids(other.mark_) || module_ == other.module_, "module: cannot replace the child ", name_,
            " with =, since the old one would still be trained and saved\n  assign to the module itself: *", name_,
            " = ...");
    name_ = other.name_;
    module_ = other.module_;
    mark_ = std::forward<Other>(other).mark_;
    return *this;
  }

  std::string name_;
  std::shared_ptr<M> module_;
  detail::MemberMark mark_;
};

/// The base of every layer and model. Like a tensor it is a handle: a copy shares the parameters and the mode.
///
///   struct Mlp : Module {
///     Child<Linear> up = child("up", Linear(4, 16)), down = child("down", Linear(16, 1));
///     Tensor operator()(const Tensor& x) const { return down(relu(up(x))); }
///   };
class Module {
 public:
  /// Every parameter by its dotted name, frozen ones too. A tied one appears once, under the name declared first.
  NamedTensors parameters() const;
  /// This module and all below it.
  std::vector<const Module*> modules() const;
  /// The number of elements in `parameters()`.
  Index parameter_count() const;
  /// Frozen parameters want no gradient, so no optimiser moves them.
  void set_frozen(bool frozen = true) const;

  /// The mode of this module and all below it, for layers such as `Dropout`. It starts as true, and has no effect on
  /// gradients.
  void set_training(bool training = true) const;
  bool is_training() const { return shared_->training; }

  /// The parameters and the buffers.
  NamedTensors state() const;
  /// Writes `state()` as a safetensors file.
  void save(const std::filesystem::path& file) const;
  /// These overwrite `state()` by name, converting to each tensor's dtype and device. If a name or a shape is wrong,
  /// they throw and change nothing.
  LoadResult load(const std::filesystem::path& file, const LoadOptions& options = {}) const;
  LoadResult copy_from(const NamedTensors& source, const LoadOptions& options = {}) const;
  LoadResult copy_from(const Module& source, const LoadOptions& options = {}) const;
  /// Polyak averaging: each float tensor of `state()` moves by `rate` times its distance to the source's, and the
  /// others are copied. For a bf16 tensor the module keeps the fp32 average, so that small steps add up.
  void blend_from(const Module& source, double rate) const;

  // These are for subclasses. They are public since Clang checks a member's initialiser from where the module is made,
  // as in `Net net{}`, if a default argument in it is a `Location`.

  /// Declares `value` a parameter that wants a gradient, and returns it. To tie weights, declare one tensor twice.
  /// Assigning to the returned handle is an error: write to it with `assign`.
  Tensor parameter(std::string name, Tensor value);
  /// Declares a tensor that is saved, loaded and copied, but not trained. Update it with `assign`.
  Tensor buffer(std::string name, Tensor value);
  /// As `parameter`, but `value` may be undefined, and then the module stays without it.
  Tensor optional_parameter(std::string name, Tensor value);

  template <class M>
  Child<M> child(std::string name, std::shared_ptr<M> module) {
    declare({name, {}, module});
    Child<M> declared(std::move(name), std::move(module));
    declared.mark_.set();
    return declared;
  }
  template <class M>
  Child<M> child(std::string name, M module) {
    return child(std::move(name), std::make_shared<M>(std::move(module)));
  }

 private:
  /// A parameter, a buffer or a child.
  struct Member {
    std::string name;
    Tensor tensor;
    std::shared_ptr<const Module> child;
    bool is_buffer = false;
  };
  /// What copies of the handle have in common, besides tensors.
  struct Shared {
    bool training = true;
    NamedTensors averages;
  };
  void declare(Member member);
  static Tensor marked(Tensor handle);
  void visit(const std::string& prefix, const std::function<void(const std::string&, const Member&)>& f) const;
  NamedTensors tensors(bool with_buffers) const;

  std::vector<Member> members_;
  std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
  detail::Membership membership_;  // last, so that the derived class's members are copied right after it
};

}  // namespace pb
