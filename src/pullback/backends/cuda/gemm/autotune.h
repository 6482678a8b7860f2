// Autotuning: timing several kernels for the same work, and choosing the fastest.
#pragma once

#include <pullback/backends/cuda/runtime.h>

#include <chrono>
#include <vector>

namespace pb::cuda {

/// Keeps `stream` idle for this long, so that the host gets ahead, and what it queues next runs back to back.
void stall(Stream stream, std::chrono::microseconds time);

/// False while `stream` is being captured, and while autotuning has had its share of the process's time: 10 s and 2%.
bool may_autotune(Stream stream);

struct Candidates {
  std::size_t count = 0;
  /// Queues one candidate; false if it cannot run. Candidate 0 is the default, and can.
  std::function<bool(std::size_t candidate)> queue;
  int repeats = 1;            ///< Runs in each timing, for work that is short beside the cost of an event.
  std::span<std::byte> kept;  ///< Device memory to put back as it was. Its copy is on the host, to spare the peak.
};

/// Waits for the stream, and returns the fastest candidate.
std::size_t autotune(Stream stream, const Candidates& candidates);

/// How often this process has called `autotune`.
Index autotune_count();

/// From each candidate's time in each round: the one that typically beats candidate 0 by most, and by 3%; else 0. Only
/// times of one round are compared, since the clock of a card at its power limit drifts. Infinity means not timed.
std::size_t clearly_fastest(const std::vector<std::vector<double>>& rounds);

}  // namespace pb::cuda
