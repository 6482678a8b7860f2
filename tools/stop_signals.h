#pragma once

#include <pullback/core/scoped.h>

#include <csignal>

namespace pb::cli {

/// Turns Ctrl-C and SIGTERM into a request to stop, until the scope ends. A second signal ends the process as usual,
/// unless it comes within a second: `timeout`, for one, sends each signal twice.
class StopSignals : Pinned {
 public:
  StopSignals();
  ~StopSignals();

  /// The signal that came, or 0.
  static int received();

 private:
  struct sigaction interrupt_{}, terminate_{};
};

}  // namespace pb::cli
