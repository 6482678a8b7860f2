// Where the time of a workload goes, by op.
#pragma once

#include <pullback/autograd/observer.h>
#include <pullback/check/timing.h>

namespace pb {

/// Figures are means for one run of the workload.
struct Profile {
  struct Row {
    std::string op;
    Pass pass = Pass::forward;
    double calls = 0;
    double ms = 0;  ///< Includes the ops that this one calls.
  };

  std::vector<Row> rows;  ///< Largest first.
  double outside_ms = 0;  ///< Between ops: sums and conversions of gradients, copies and, on the CPU, all host work.
  double total_ms = 0;
};

/// Says which row a call counts for.
using RowNamer = std::function<std::string(const OpEvent&)>;

/// Warms up, then observes `repeats` runs, with a device event at each end of each op. On a GPU the host is kept
/// ahead, so the times are those of kernels that run back to back. The workload's ops must be this thread's.
/// Without `name`, each op has its rows.
Profile profile(const Workload& workload, Device device, int repeats = 5, const RowNamer& name = {});

}  // namespace pb
