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

/// The cases of more than one op: `small_ops` and `op_overhead`, which time the runtime itself, and `mla_glue`.
std::vector<Benchmark> runtime_benchmarks();

}  // namespace pb
