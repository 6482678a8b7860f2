#pragma once

#include <pullback/core/scoped.h>

#include <array>
#include <csignal>
#include <functional>

namespace pb::cli {

/// Turns Ctrl-C, SIGTERM, a scheduler's warnings, a closed terminal and a closed pipe into a request to stop, until the
/// scope ends. A second Ctrl-C or SIGTERM ends the process as usual, unless it comes within a second: `timeout`, for
/// one, sends each twice.
class StopSignals : Pinned {
 public:
  static constexpr std::array numbers{SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU, SIGHUP, SIGPIPE};

  /// `on_first` runs in the handler of the first signal.
  explicit StopSignals(std::function<void()> on_first = [] {});
  ~StopSignals();

  /// The signal that came, or 0.
  static int received();

 private:
  std::array<struct sigaction, numbers.size()> previous_{};
};

}  // namespace pb::cli
