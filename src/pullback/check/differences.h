// Holding gradients to finite differences. Internal.
#pragma once

#include <pullback/check/report.h>
#include <pullback/core/generator.h>

#include <random>

namespace pb::detail {

/// Central differences of the sum over outputs of <cotangent, output>. Every run sees the same random numbers, and the
/// `held` fields and stop-gradient values of the first.
class FiniteDifferences {
 public:
  static constexpr double tolerance = 1e-6;

  /// `evaluate` gives the outputs for the inputs' present contents. Those without a cotangent are ignored.
  FiniteDifferences(std::function<NamedTensors()> evaluate, const NamedTensors& cotangents, std::uint64_t seed);
  ~FiniteDifferences();

  /// Nudges `input` in place, and puts it back. `term_size` is as in `Criteria`.
  Finding check(const Tensor& input, const Tensor& gradient, double term_size = 0);

 private:
  class Holder;
  class Nudger;
  Finding measure(const Tensor& input, const Tensor& gradient, double term_size);
  /// The outputs, end to end.
  std::vector<double> run();

  std::function<NamedTensors()> evaluate_;
  std::vector<std::string> outputs_;
  std::vector<double> cotangents_;
  std::unique_ptr<Holder> holder_;
  Generator start_;
  std::string too_coarse_;
  std::mt19937_64 random_;
};

}  // namespace pb::detail
