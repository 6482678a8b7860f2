// Tensors by name: loading, copying and selecting a module's parameters or an optimiser's state.
#pragma once

#include <pullback/io/safetensors.h>

namespace pb {

struct LoadOptions {
  bool allow_missing = false;  ///< A tensor that the source lacks keeps its values.
  bool allow_extra = false;    ///< The source may hold names that nothing takes.
  /// Names in the source to pass over, as if they were not there.
  std::function<bool(std::string_view name)> ignored{};
};

/// The names that `LoadOptions` allowed not to match, in alphabetical order.
struct LoadResult {
  std::vector<std::string> missing, extra;
};

/// Overwrites each tensor of `state` with the one of its name in `file`, converting between float dtypes and devices.
/// A missing name, an extra one or a wrong shape is an `InputError`, thrown before anything is written.
/// `save_safetensors` writes such a file.
LoadResult load_state(const NamedTensors& state, const Safetensors& file, const LoadOptions& options = {});

inline LoadResult load_state(const NamedTensors& state, const std::filesystem::path& file,
                             const LoadOptions& options = {}) {
  return load_state(state, Safetensors(file), options);
}

/// The same from memory. All of `source` is read before anything is written, so the two may share tensors.
LoadResult copy_state(const NamedTensors& state, const NamedTensors& source, const LoadOptions& options = {});

/// Moves the tensors that `chosen` accepts out of `tensors`, and returns them: a way to split parameters into groups.
NamedTensors take_if(NamedTensors& tensors, const std::function<bool(std::string_view name, const Tensor&)>& chosen);

namespace detail {
/// Throws unless `source`, of which only shapes and dtypes are read, can overwrite `state`. Errors open with `origin`.
LoadResult match_state(const NamedTensors& state, const NamedTensors& source, const LoadOptions& options,
                       std::string_view origin);
}  // namespace detail

}  // namespace pb
