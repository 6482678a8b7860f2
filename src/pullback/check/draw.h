// From an op's sample to a case with random inputs.
#pragma once

#include <pullback/check/case.h>

namespace pb {

Samples samples_of(const OpDef& def);

/// The inputs and attributes of `sample`, with the op's common filler applied. Float inputs are rounded to
/// `options.dtype`, unless their fields insist on another. A spec that does not fit the op is an `InputError`.
Case draw_case(const OpDef& def, const Sample& sample, TensorOptions options, std::uint64_t seed);

/// N(0, 1) for each of `outputs`, on the CPU, in values that both `dtype` and the output's dtype hold.
NamedTensors draw_cotangents(const NamedTensors& outputs, DType dtype, std::uint64_t seed);

namespace detail {

/// `spec` with each of its sizes set to 0 in turn.
std::vector<std::string> emptied_specs(const OpDef& def, std::string_view spec);

/// The sizes and inputs that `spec` names, without their values.
std::string form_of(const OpDef& def, std::string_view spec);

/// FNV-1a, which unlike `std::hash` is the same everywhere.
std::uint64_t fingerprint(std::string_view bytes);

}  // namespace detail
}  // namespace pb
