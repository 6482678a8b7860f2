#pragma once

#include <pullback/core/scoped.h>
#include <pullback/lm/trainer.h>

namespace pb::cli {

/// Shows a run's steps on standard error: as a bar on a terminal, and otherwise as a plain line now and then.
class Progress : Pinned {
 public:
  explicit Progress(Index steps);
  /// Ends the bar's line.
  ~Progress();

  void update(const lm::StepRecord& record);

 private:
  Index steps_;
  bool on_terminal_, shown_ = false;
  double seconds_ = 0, tokens_ = 0;  // of a step, averaged over the last few
  double since_shown_ = 0;
  Index seen_ = 0;
};

}  // namespace pb::cli
