// When a run that saves by time does so. Internal.
#pragma once

#include <pullback/core/dtype.h>

namespace pb::lm::detail {

/// A save is due when ten minutes of work would otherwise be at risk. Before that, one is due each time the steps have
/// grown by a quarter, if saves have paused training for under 5% of the time: so a run that diverges early loses
/// little. All times are in seconds, and the policy reads no clock.
class SavePolicy {
 public:
  /// `bytes` is the size of a checkpoint, from which the first save's cost is guessed.
  SavePolicy(Index bytes, double check_time);

  void stepped(double time);
  /// Training paused to check the weights, and to save them if they `passed`.
  void paused(double time, bool passed);
  void write_began() { began_ = work_; }
  void write_ended();

  bool is_due() const;
  /// Whether a save that is due should go to the disk. A copy in memory will do for the first seconds after a write.
  bool should_write() const;
  /// Whether training must wait for the write that is under way.
  bool must_wait() const;

 private:
  Index steps_ = 0, checked_steps_ = 0;
  double step_time_ = 0, pause_time_, write_time_, all_pauses_ = 0;
  /// Times on a clock that runs only while the run trains: now, and when the latest write and the latest finished
  /// write began.
  double work_ = 0, began_ = 0, safe_ = 0;
  double retry_ = 0;  ///< When to look again at weights that failed their check.
};

}  // namespace pb::lm::detail
