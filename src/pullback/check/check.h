// Checking ops from their samples. docs/checking.md describes each check.
#pragma once

#include <pullback/check/case.h>
#include <pullback/check/report.h>

namespace pb {

struct CheckOptions {
  std::optional<Device> device;  ///< Both, if unset. With no GPU, its checks are skipped.
  std::optional<DType> dtype;    ///< All that the device has, if unset. Gradcheck belongs to the CPU in fp64.
  std::uint64_t seed = 0;
  bool deterministic = false;  ///< Use deterministic mode for every check, and not only for `Check::repeat`.
  /// Which samples `check_op` takes: `test` brings the `refused` ones along.
  Sample::Kind kind = Sample::Kind::test;
  /// The folder in which failures are saved as cases. If empty, none is saved.
  std::filesystem::path failures;
};

/// Every check that applies, on each sample of the chosen kind.
Report check_op(const OpDef& def, const CheckOptions& options = {});

/// The same on one sample, which need not be among the op's own. A spec that does not fit the op, or a call
/// that its reference refuses, is an `InputError`.
Report check_sample(const OpDef& def, const Sample& sample, const CheckOptions& options = {});

}  // namespace pb
