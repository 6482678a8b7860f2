// Running a case again.
#pragma once

#include <pullback/check/case.h>
#include <pullback/check/report.h>

namespace pb {

/// Unless told otherwise, a saved failure runs where it failed. Other cases run on the GPU in bf16, or with no GPU on
/// the CPU in fp64.
struct ReplayOptions {
  std::optional<Device> device;
  std::optional<DType> dtype;
  bool deterministic = false;
};

struct Replay {
  Report report;         ///< A result that has nothing to be judged by is skipped, unless it holds NaN.
  NamedTensors results;  ///< Every "out.NAME" and "grad.NAME", on the CPU. Empty if the op threw.
};

/// Runs the case forward and backward, and judges it by its expected results, or by the check that it failed.
/// Inputs that the op refuses are an `InputError`.
Replay replay(const Case& subject, const ReplayOptions& options = {});

namespace detail {
/// Writes a case into `folder`, with all that `replay` needs to repeat the check, and returns its path.
std::filesystem::path save_failure(const std::filesystem::path& folder, Case subject, const Sample& sample,
                                   const Finding& failure);
}  // namespace detail

}  // namespace pb
