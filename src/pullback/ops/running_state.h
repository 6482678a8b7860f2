// State that a forward pass updates, such as batch norm's running statistics.
#pragma once

#include <pullback/core/tensor.h>

namespace pb {

/// `assign(state, value)`, made so that each batch counts once. It does nothing unless `updates_state()`, and a
/// `Stepper` undoes it if the step is skipped or runs out of memory. `value` is taken as a constant.
void update_state(const Tensor& state, const Tensor& value, Location where = {});

namespace detail {

/// Undoes the calls of `update_state` in work that runs out of memory, or in a step that is skipped.
class StateRollback {
 public:
  void attempt(const std::function<void()>& work);
  /// Within `attempt`, saves each state that has ever been updated, as a graph's replay may be about to update it.
  void save_known();
  /// Within `attempt`, captures a whole step, whose graph then saves and restores the states by itself.
  void capture_step(const std::function<void()>& work);
  /// Within either of those. It does not wait for the device.
  void undo_unless_finite(const Tensor& norm) const;
  void before_update(const Tensor& state);

 private:
  void save(const Tensor& state);

  struct Backup {
    Tensor state, old;
  };
  struct Known {
    Tensor state;
    bool in_graph = false;  ///< A replay updates it, even if it is a view that nothing else holds.
  };
  std::vector<Known> known_;
  /// In the order of saving. They are restored in reverse, so that of overlapping views the oldest wins.
  std::vector<Backup> backups_;
  bool captures_step_ = false;
};

}  // namespace detail
}  // namespace pb
