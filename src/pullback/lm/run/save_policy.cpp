#include <pullback/lm/run/save_policy.h>

#include <algorithm>

namespace pb::lm::detail {
namespace {

constexpr double most_at_risk = 600, share_of_time = 0.05;
/// The pauses that any run may have, however short it is.
constexpr double unnoticed = 0.25;
constexpr double least_between_writes = 10;
/// Cautious guesses, in bytes a second.
constexpr double copy_speed = 1e9, disk_speed = 2e8;

}  // namespace

SavePolicy::SavePolicy(Index bytes, double check_time)
    : pause_time_(check_time + static_cast<double>(bytes) / copy_speed),
      write_time_(static_cast<double>(bytes) / disk_speed) {}

void SavePolicy::stepped(double time) {
  ++steps_;
  step_time_ = time;
  work_ += time;
}

void SavePolicy::paused(double time, bool passed) {
  all_pauses_ += time;
  checked_steps_ = steps_;
  if (passed) pause_time_ = time;
  retry_ = passed ? 0 : work_ + std::min(time / share_of_time, most_at_risk);
}

void SavePolicy::write_ended() {
  write_time_ = work_ - began_;
  safe_ = began_;
}

// Both allow for two more steps, since the GPU is a step behind the host.
bool SavePolicy::must_wait() const { return work_ + 2 * step_time_ - safe_ >= most_at_risk; }

bool SavePolicy::is_due() const {
  if (steps_ == checked_steps_ || work_ < retry_) return false;
  // Work stays at risk until its write has ended. On a very slow disk, training waits for the rest of the write.
  const double ahead = 2 * step_time_ + std::min(1.5 * write_time_, most_at_risk / 2);
  if (work_ + ahead - safe_ >= most_at_risk) return true;
  return 4 * steps_ >= 5 * checked_steps_ && all_pauses_ + pause_time_ <= unnoticed + share_of_time * work_;
}

bool SavePolicy::should_write() const { return work_ - began_ >= least_between_writes; }

}  // namespace pb::lm::detail
