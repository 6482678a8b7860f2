// The result of a backward pass.
#pragma once

#include <pullback/core/tensor.h>

#include <unordered_map>

namespace pb {

/// Gradients by tensor. Each is dense, at least fp32, and shares memory with no other.
class Gradients {
 public:
  /// Calls `f(tensor, gradient)` for each, in no particular order.
  template <class F>
  void for_each(const F& f) const {
    for (const auto& [key, entry] : entries_) f(entry.tensor, entry.gradient);
  }
  /// False for a tensor that the loss never reached, which is not the same as a zero gradient.
  bool contains(const Tensor& tensor) const { return entries_.contains(&tensor.self()); }
  const Tensor& operator[](const Tensor& tensor) const {
    const auto found = entries_.find(&tensor.self());
    require(found != entries_.end(), "gradients: there is none for this ", tensor,
            " tensor: the loss does not depend on it, or it is neither a leaf that wants one nor watched");
    return found->second.gradient;
  }
  Index size() const { return std::ssize(entries_); }
  void clear() { entries_.clear(); }

  /// Removes a gradient, and returns it.
  Tensor take(const Tensor& tensor) {
    Tensor gradient = (*this)[tensor];
    entries_.erase(&tensor.self());
    return gradient;
  }
  /// The place of `tensor`'s gradient, which is undefined at first.
  Tensor& slot(const Tensor& tensor) {
    return entries_.try_emplace(&tensor.self(), Entry{tensor, {}}).first->second.gradient;
  }

 private:
  struct Entry {
    Tensor tensor, gradient;  // holding the tensor keeps its address from being reused as a key
  };
  std::unordered_map<const detail::TensorData*, Entry> entries_;
};

}  // namespace pb
