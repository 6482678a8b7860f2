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

/// `forward`, which also saves what only higher derivatives read.
Saved forward_for_any_order(OpRef op);

/// The tensors that VJPs read.
TensorList saved_tensors(const Saved& saved);

/// Fills an outline with those tensors. Throws if one is unknown or not as the forward made it, or if the first VJP
/// reads one that is missing.
void restore(const Saved& outline, NamedTensors tensors);

}  // namespace pb::c_api
