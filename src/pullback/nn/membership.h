// Which module a tensor belongs to, so that none is left out of training in silence. Internal.
#pragma once

#include <pullback/core/tensor.h>

namespace pb::detail {

struct ModuleRecord;

/// A member of every `Module`. Its copies share one record, which lists the module's tensors and knows its parent. It
/// also notices each copy, move and assignment of the module, for `is_part_of_module_copy`.
class Membership {
 public:
  Membership();
  Membership(const Membership& other) noexcept { *this = other; }
  Membership& operator=(const Membership& other) noexcept;
  ~Membership();

  void add(const std::string& name, const Tensor& tensor) const;
  void add(const Membership& child) const;

 private:
  std::shared_ptr<ModuleRecord> record_;
};

/// An optimiser or an accumulator has this tensor.
void note_trained(const Tensor& tensor);

/// `reached` has a gradient, but is not among the parameters being trained, of which `trained` is one. Throws if
/// nothing trains any part of its tree of modules, as happens to a member that is not a `Child`. A module that was in
/// place before that of `trained` began cannot be its member, and passes.
void refuse_if_forgotten(const Tensor& reached, const Tensor& trained);

}  // namespace pb::detail
