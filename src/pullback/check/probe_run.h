// Finding the first op at which a real run leaves its replay in fp64.
#pragma once

#include <pullback/check/report.h>
#include <pullback/core/op_def.h>

namespace pb {

/// One result of one op.
struct ProbeRow {
  std::string module;  ///< The `NameScope` of the call.
  std::string op;
  Pass pass = Pass::forward;
  std::string tensor;            ///< "out.y" or "grad.x"
  Status status = Status::pass;  ///< Decided by the op's own error alone.
  /// The op's own relative L2 error, on the inputs that it really got, and the most that is allowed.
  double error = 0, tolerance = 0;
  double accumulated = 0;  ///< Against the fp64 run, in which each op takes the fp64 results of those before it.
  /// The same, against an fp64 run with the weights of `ProbeOptions::unquantized`, if that is set.
  std::optional<double> unquantized{};
  bool has_nan = false;
  std::string detail{};  ///< What is wrong and where.
};

struct ProbeOptions {
  /// Replay only the ops in these name scopes and below them, such as "model.layers.3". By default, all.
  std::vector<std::string> scopes{};
  std::filesystem::path failures{};  ///< The folder in which to save the first wrong call. By default it is not saved.
  std::uint64_t seed = 0;            ///< Of the cotangent, for a result that is not a single number.
  bool fusions = true;               ///< If false, the run is `Unfused`: each part of a fused op has its own rows.
  /// From the `packed` bytes of an NF4 weight to the weight before it was quantised; an undefined result leaves it as
  /// decoded. It is asked at each use, from another thread, so it can read the weight from a file.
  std::function<Tensor(const Tensor& packed)> unquantized{};
  std::function<void(const ProbeRow&)> on_row{};  ///< Sees each row as soon as it is known.
};

struct ProbeReport {
  std::vector<ProbeRow> rows;  ///< In the order of the run.
  std::optional<ProbeRow> first_failure;
  std::filesystem::path case_file;  ///< Where that call was saved for `replay`.

  bool passed() const { return !first_failure; }
  /// The first failure in full; empty if there is none.
  std::string failure() const;
};

/// Runs `f` on a tape, and backward from its result if that depends on a tensor that wants a gradient. Each op is
/// replayed on the CPU in fp64 and judged as soon as it has run. `f` must not run a backward pass of its own.
/// It is an `InputError` if no op runs, or none in one of the scopes.
ProbeReport probe_run(const std::function<Tensor()>& f, const ProbeOptions& options = {});

}  // namespace pb
