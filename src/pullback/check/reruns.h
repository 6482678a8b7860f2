// Running a reference again to learn what its zeros and small values are made of. Internal.
#pragma once

#include <pullback/check/judge.h>

namespace pb::detail {

/// With NaN in place of every float.
NamedTensors poisoned(NamedTensors tensors);

/// Answers the two questions of `Criteria`. Each costs further runs, made on first use and shared by all results.
class Reruns {
 public:
  /// The reference's results for other cotangents.
  using Rerun = std::function<NamedTensors(const NamedTensors& cotangents)>;

  /// `with_nan_inputs` is optional. Without it, no zero of an output counts as structural.
  Reruns(NamedTensors cotangents, Rerun rerun, std::function<NamedTensors()> with_nan_inputs = {})
      : cotangents_(std::move(cotangents)), rerun_(std::move(rerun)), with_nan_inputs_(std::move(with_nan_inputs)) {}

  /// Sets `tainted` and `terms` for the result `name`. They refer to this object.
  void attach(Criteria& criteria, const std::string& name);

 private:
  NamedTensors gradient_terms() const;

  NamedTensors cotangents_;
  Rerun rerun_;
  std::function<NamedTensors()> with_nan_inputs_;
  std::optional<NamedTensors> tainted_outputs_, tainted_gradients_, terms_;
};

}  // namespace pb::detail
