// Benchmarks of ops, from their samples.
#pragma once

#include <pullback/check/timing.h>

namespace pb {

/// The phases of one sample: "fwd+bwd", after "fwd" if the sample asks for it; only "fwd" for an op with no gradient.
/// The op runs on a tape, and its inputs are activations that get gradients of their own dtype, as inside a model.
/// Making the workload of a call that the op refuses is an `InputError`.
std::vector<Benchmark> benchmarks_of(const OpDef& def, const Sample& sample);

/// Those of all the op's `bench` samples.
std::vector<Benchmark> benchmarks_of(const OpDef& def);

/// What the runtime itself costs: `small_ops` and `op_overhead`.
std::vector<Benchmark> runtime_benchmarks();

}  // namespace pb
