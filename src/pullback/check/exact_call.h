// One call out of a real run, repeated on the CPU in fp64. Internal.
#pragma once

#include <pullback/check/case.h>
#include <pullback/check/report.h>
#include <pullback/core/generator.h>

#include <set>

namespace pb::detail {

/// It runs on threads of its own, which the caller's tapes, observers and replaced kernels do not reach.
struct ExactCall {
  Case subject;                  ///< Its tensors are on the CPU.
  std::set<std::string> wanted;  ///< The inputs with gradients, for a VJP.
  Generator random;              ///< As it was before the call.
  NamedTensors saved_outputs{};  ///< What a VJP reads in place of the outputs of its forward in fp64.
  /// If set, it takes an input's name. A tensor that it returns stands for that input wherever it is decoded from NF4.
  std::function<Tensor(const std::string& input)> unquantized{};

  /// Every "grad.NAME" if any is wanted, and else every "out.NAME".
  NamedTensors results() const;

  struct Verdict {
    std::vector<Finding> findings;
    Sample sample;  ///< The bounds that applied, for a case file.
  };
  /// Holds what a run in `dtype` gave to `subject.expected`.
  Verdict judge(const NamedTensors& got, DType dtype) const;
};

}  // namespace pb::detail
