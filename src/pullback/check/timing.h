// Timing work on a device.
#pragma once

#include <pullback/core/op_def.h>
#include <pullback/core/settings.h>

namespace pb {

/// Something to time. The functions own the tensors that they use.
struct Workload {
  std::function<void()> run;
  std::function<void()> prepare;  ///< If set, it precedes each `run` and is not timed.
  Work work;                      ///< For the share of the roofline; zero if there is none to speak of.
  Index ops = 0;                  ///< If set, the time is also reported for each of this many ops.
};

/// One row of `pullback bench`.
struct Benchmark {
  std::string name;
  std::string phase;  ///< "fwd", "fwd+bwd" or "step".
  std::function<Workload(TensorOptions)> make;
  std::optional<Device> device;  ///< The only device on which the case means anything, if there is one.
  std::optional<DType> dtype;    ///< Where the case is not in bf16 on the GPU and fp32 on the CPU.
  bool is_light = false;         ///< Quick enough that a CPU runs it without being asked by name.
};

struct Timing {
  double ms = 0;                          ///< The median.
  double fastest_ms = 0, slowest_ms = 0;  ///< The extremes.
  Index peak_bytes = 0;                   ///< Of all live tensors and workspaces.
  KernelPath path = KernelPath::general;
};

/// Warms up, then times `repeats` runs between device events. On a GPU, the L2 cache is flushed before each.
Timing measure(const Workload& workload, Device device, int repeats = 20);

/// What a device reaches on a large copy and a large matrix product.
struct Roofline {
  double bytes_per_s = 0, flop_per_s = 0;

  static Roofline measured(TensorOptions options);
  /// The least time that `work` can take.
  double ms(Work work) const { return 1e3 * std::max(work.bytes / bytes_per_s, work.flop / flop_per_s); }
};

}  // namespace pb
