#include <pullback/nn/state.h>

namespace pb {

void load_state(const NamedTensors& state, const Safetensors& file,
                const std::function<bool(std::string_view name)>& ignored) {
  const std::string path = file.path().string();
  for (const auto& [name, tensor] : state) {
    require<InputError>(file.contains(name), path, ": the tensor ", name, " is missing");
    const DType dtype = file.dtype(name);
    const bool converts = dtype == tensor.dtype() || (is_float(dtype) && is_float(tensor.dtype()));
    require<InputError>(converts && file.shape(name) == tensor.shape(), path, ": ", name, " must be ", tensor, ", got ",
                        dtype, file.shape(name));
    require(!tensor.overlaps_itself(), "load_state: the elements of ", name, " share memory, as in a broadcast");
  }
  for (const std::string& name : file.names()) {
    require<InputError>(state.contains(name) || (ignored && ignored(name)), path, ": the tensor ", name,
                        " is not expected");
  }
  for (const auto& [name, tensor] : state) assign(tensor, file.load(name));
}

}  // namespace pb
