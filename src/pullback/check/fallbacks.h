// Finding the calls that miss an op's tuned kernels, and what that costs.
#pragma once

#include <pullback/autograd/observer.h>
#include <pullback/check/timing.h>

#include <set>

namespace pb {

/// Notes each call in which an op that has tuned kernels takes its general one. Observing leaves the device alone.
class Fallbacks final : public Observer {
 public:
  static constexpr double large_share = 0.2;

  void before(const OpEvent& event) override;
  void after(const OpEvent& event) override;

  /// A sentence for each of those calls that takes a large share of `workload`. It is profiled, and so runs three
  /// times, but only if any call was noted.
  std::vector<std::string> warnings(const Workload& workload, Device device) const;

 private:
  KernelPath earlier_path_ = KernelPath::general;
  std::set<std::string> calls_;
};

}  // namespace pb
