// Finding by measurement the fastest of several ways to queue the same work.
#pragma once

#include <pullback/backends/cuda/runtime.h>

#include <chrono>
#include <vector>

namespace pb::cuda {

/// Keeps `stream` idle for this long, so that the host gets ahead, and what it queues next runs back to back.
void hold(Stream stream, std::chrono::microseconds time);

/// False while `stream` is being captured, and while races have had their share of the process's time: 10 s and 2%.
bool may_race(Stream stream);

struct Race {
  std::size_t entrants = 0;
  /// Queues the work in one entrant's way; false if that cannot run. Entrant 0 is the favourite, and can.
  std::function<bool(std::size_t entrant)> queue;
  int laps = 1;               ///< Runs in each timing, for work that is short beside the cost of an event.
  std::span<std::byte> kept;  ///< Device memory to put back as it was. Its copy is on the host, to spare the peak.
};

/// Waits for the stream, and returns the winner.
std::size_t run_race(Stream stream, const Race& race);

/// The races that this process has run.
Index race_count();

/// From each entrant's time in each round: the one that typically beats entrant 0 by most, and by 3%; else 0. Only
/// times of one round are compared, since the clock of a card at its power limit drifts. Infinity marks a dropout.
std::size_t clear_winner(const std::vector<std::vector<double>>& rounds);

}  // namespace pb::cuda
