// State that a forward pass updates, such as batch norm's running statistics.
#pragma once

#include <pullback/core/tensor.h>

namespace pb {

/// `assign(state, value)`, made so that each batch counts once. It does nothing unless `updates_state()`, and a
/// `Stepper` undoes it if the step runs out of memory.
void update_state(const Tensor& state, const Tensor& value, Location where = {});

namespace detail {

/// Undoes the calls of `update_state` in work that runs out of memory.
class StateRollback {
 public:
  void attempt(const std::function<void()>& work);
  /// Within `attempt`, saves each state that has ever been updated, as a graph's replay may be about to update it.
  void save_known();
  void before_update(const Tensor& state);

 private:
  struct Entry {
    Tensor state, saved;
  };
  std::vector<Entry> entries_;
};

}  // namespace detail
}  // namespace pb
