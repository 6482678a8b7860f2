// Judging a result against its reference. Internal.
#pragma once

#include <pullback/check/report.h>
#include <pullback/core/samples.h>

namespace pb {

/// The relative L2 error that a dtype is allowed: 1e-9, 1e-4 or 2e-2.
constexpr double default_tolerance(DType dtype) {
  return dtype == DType::bf16 ? 2e-2 : dtype == DType::fp32 ? 1e-4 : 1e-9;
}

struct Criteria {
  double tolerance = default_tolerance(DType::fp64);
  /// Replaces the bounds on the L2 error and the worst row.
  std::optional<Sample::Elementwise> elementwise;
  /// The root-mean-square size of the terms, for a result that vanishes by cancellation.
  double term_size = 0;

  // Values alone cannot tell a structural zero from a sum that cancelled. These can, by running the reference again,
  // so they are only asked when the verdict depends on them.
  /// The reference with NaN in all that it is computed from. What is still 0 is structural.
  std::function<Tensor()> tainted;
  /// The size of the terms that each element is a sum of.
  std::function<Tensor()> terms;
};

/// Sets the status, error, tolerance and detail of a finding. The tensors may have any device and strides.
/// The rules are in docs/checking.md.
Finding judge(const Tensor& got, const Tensor& expected, const Criteria& criteria);

/// Passes only if the shapes, dtypes and bits are the same.
Finding judge_bits(const Tensor& got, const Tensor& expected);

namespace detail {

/// A failure that no error measures.
Finding failure(std::string what, std::string tensor = {});

/// Values that are not finite count as 0.
double root_mean_square(const std::vector<double>& values);

}  // namespace detail
}  // namespace pb
