// Loading tensors by name: a module's parameters, an optimiser's state, or both from one file.
#pragma once

#include <pullback/io/safetensors.h>

namespace pb {

/// Overwrites each tensor of `state` with the one of its name in `file`, converting between float dtypes and devices.
/// A missing name, a wrong shape, or a tensor that is left over and not `ignored` is an `InputError`, thrown before
/// anything is written. `save_safetensors` writes such a file.
void load_state(const NamedTensors& state, const Safetensors& file,
                const std::function<bool(std::string_view name)>& ignored = {});

inline void load_state(const NamedTensors& state, const std::filesystem::path& file) {
  load_state(state, Safetensors(file));
}

}  // namespace pb
