// What the checker finds.
#pragma once

#include <pullback/core/settings.h>
#include <pullback/core/tensor.h>

#include <filesystem>

namespace pb {

/// From the best news to the worst.
enum class Status : std::uint8_t { pass, skip, fail };
constexpr auto names_of(Status /*tag*/) { return std::array{"PASS", "SKIP", "FAIL"}; }

enum class Check : std::uint8_t {
  reference,     ///< The fp64 run gives no NaN.
  gradcheck,     ///< Its gradients agree with finite differences.
  second_order,  ///< So do the gradients of its VJP, if it has higher derivatives.
  parity,        ///< Another device or dtype agrees with it.
  transposed,    ///< The same, with column-major inputs and cotangents,
  sliced,        ///< with gaps between their rows,
  misaligned,    ///< or starting one element into their buffers.
  broadcast,     ///< Strides of 0 give the results of dense copies.
  frozen,        ///< Freezing inputs changes no other result.
  unused,        ///< A missing cotangent counts as zero.
  padding,       ///< NaN in the padding changes no result.
  repeat,        ///< Deterministic mode repeats bit for bit.
  taped,         ///< `call` on a tape agrees with the reference too.
  empty,         ///< A size of 0 gives the right result, or an error.
  shapes,        ///< A wrong shape is refused.
  refusal,       ///< A `refuses` sample throws as it says.
  coverage,      ///< Some sample exercises each input and attribute.
  zeros,         ///< Zeros in place of a result would fail in some sample.
};
constexpr auto names_of(Check /*tag*/) {
  return std::array{"reference",  "gradcheck", "second_order", "parity",  "transposed", "sliced",
                    "misaligned", "broadcast", "frozen",       "unused",  "padding",    "repeat",
                    "taped",      "empty",     "shapes",       "refusal", "coverage",   "zeros"};
}

/// One check of one tensor. The first four checks report every tensor, and the others only their worst.
struct Finding {
  std::string op, sample;  ///< Empty for a function.
  std::uint64_t seed = 0;
  Check check = Check::parity;
  TensorOptions options{DType::fp64, Device::cpu};
  KernelPath path = KernelPath::general;  ///< The most specialised one that ran.
  std::string tensor;                     ///< "out.y" or "grad.x"; empty if the finding is about the whole call.
  Status status = Status::pass;
  double error = 0, tolerance = 0;
  std::string detail;               ///< What is wrong and where; why it was skipped; or a remark.
  std::filesystem::path case_file;  ///< Where a failure was saved.
  /// It passes only because the error is measured against terms that cancel. Against the result itself it would fail.
  bool by_terms = false;
};

struct Report {
  std::vector<Finding> findings;

  Index count(Status status) const;
  /// Nothing failed, and something passed.
  bool passed() const { return count(Status::fail) == 0 && count(Status::pass) > 0; }
  /// Each failure in full, one after another; empty if there is none.
  std::string failures() const;
  void add(const Report& other) { findings.insert(findings.end(), other.findings.begin(), other.findings.end()); }
};

/// The status, with a star for a pass that is `by_terms`.
std::string verdict(const Finding& finding);
std::string to_string(const Finding& finding);

namespace detail {
/// Marks a pass as `by_terms`, given how it fails without them.
void note_cancellation(Finding& found, const Finding& plain);
/// `value` to a few significant digits.
std::string rounded(double value, int digits = 2);
/// The place of a row-major index: "[2, 7]".
Shape unravel(Index index, const Shape& shape);
}  // namespace detail

}  // namespace pb
