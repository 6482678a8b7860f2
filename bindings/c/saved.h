// A forward's saved state as plain tensors, and back.
#pragma once

#include <pullback/autograd/dispatch.h>

namespace pb::c_api {

/// Stands for the caller's place in C, which is not known. Messages lose it on their way out.
inline constexpr Location from_c({}, "C", 0);

/// In the order of declaration.
using TensorList = std::vector<std::pair<std::string, Tensor>>;

/// What `forward` would return for `op`, with a placeholder for every tensor. Optional aux are left undefined.
Saved outline(OpRef op);

/// The tensors that the VJP reads.
TensorList saved_tensors(const Saved& saved);

/// Fills an outline with those tensors, and with any inputs that are given for higher derivatives. Throws if one is
/// missing, unknown, or not as the forward made it.
void restore(const Saved& outline, NamedTensors tensors);

/// Whether the op's higher derivatives come from running its `compose` again, which takes every input.
bool composes_higher(const OpDef& def);

/// Gives such an op the inputs that were not saved. Throws if its higher derivatives depend on their values.
void complete_inputs(const Saved& saved);

}  // namespace pb::c_api
