// Setting a variable for the length of a scope.
#pragma once

#include <utility>

namespace pb {

/// The base of every type that is tied to a scope or an address.
struct Pinned {
  Pinned() = default;
  ~Pinned() = default;
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;
};

/// Gives `variable` a value, and puts the old one back when the scope ends.
template <class T>
class Scoped : Pinned {
 public:
  Scoped(T& variable, T value) : variable_(variable), previous_(std::exchange(variable, std::move(value))) {}
  ~Scoped() { variable_ = std::move(previous_); }
  const T& previous() const { return previous_; }

 private:
  T& variable_;
  T previous_;
};

}  // namespace pb
