// Putting one case through the checks. Internal.
#pragma once

#include <pullback/check/execute.h>
#include <pullback/check/reruns.h>

namespace pb::detail {

/// Where a check runs.
struct Target {
  TensorOptions options{DType::fp64, Device::cpu};
  KernelPath limit = KernelPath::general;
  bool deterministic = false;
};

/// A case, the sample whose options it is judged by, and its reference. That is the case's expected results, or else is
/// computed once, on first use, together with random cotangents if the case has none.
class Trial : Pinned {
 public:
  Trial(Case subject, Sample sample, std::uint64_t seed, Target reference = {});

  /// No findings if the check does not apply to the case. Whatever the op throws becomes a finding.
  Report run(Check check, const Target& target);
  /// For a case that the user chose: it is an `InputError` if the reference's forward refuses it.
  void require_accepted() const;
  /// One run that computes no reference and draws no cotangents. Results that the case does not expect are skipped.
  Report run_as_given(const Target& target, NamedTensors& results);

  /// The results that this case has, not empty, and of which `wanted` holds: for each, whether zeros in its place would
  /// fail on `target`. In fp64 that is for gradcheck to say, and so only of gradients.
  std::map<std::string, bool> rejects_zeros(const Target& target,
                                            const std::function<bool(const std::string&)>& wanted);
  /// Whether the reference gives other results with these attributes changed, given as JSON. Empty if it refuses them.
  std::optional<bool> depends_on(const std::string& attrs);
  bool has_padding() const { return padding_of_case().defined(); }
  /// Whether finite differences are taken.
  bool is_gradchecked() const { return samples_.no_gradcheck_reason.empty() && sample_.no_gradcheck_reason.empty(); }

  const Case& subject() const { return case_; }
  const Sample& sample() const { return sample_; }

 private:
  using Findings = std::vector<Finding>;

  Report conclude(Check check, const Target& target, const std::function<Findings()>& body);
  const NamedTensors& expected();
  NamedTensors run_reference(const Case& subject, const Setup& setup = {}) const;
  Findings dispatch(Check check, TensorOptions options);
  /// `keeps` picks the results that must be there.
  Findings against_reference(const NamedTensors& got, DType dtype,
                             const std::function<bool(const std::string&)>& keeps = {});
  Findings against_own(const NamedTensors& got, const NamedTensors& own, DType dtype);
  Finding judge_result(const std::string& name, const Tensor& got, const Tensor& wanted, Criteria criteria,
                       DType dtype);

  /// Of these gradients, by "grad.NAME".
  Findings gradcheck(const NamedTensors& gradients);
  Tensor padding_of_case() const;
  Findings padded(TensorOptions options);
  Findings laid_out(Layout layout, TensorOptions options);
  Findings broadcast(TensorOptions options);
  Findings frozen(TensorOptions options);
  Findings unused(TensorOptions options);
  Findings repeated(TensorOptions options);
  Findings emptied(TensorOptions options);
  Findings misshapen();
  Findings refused(TensorOptions options, std::string_view words);

  Case case_;
  Sample sample_;
  Samples samples_;
  std::uint64_t seed_;
  Target reference_;
  std::optional<Reruns> reruns_;
};

}  // namespace pb::detail
