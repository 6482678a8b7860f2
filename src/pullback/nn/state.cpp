#include <pullback/nn/state.h>

namespace pb {
namespace {

bool offers(const NamedTensors& source, const std::string& name, const LoadOptions& options) {
  return source.contains(name) && !(options.ignored && options.ignored(name));
}

}  // namespace

LoadResult detail::match_state(const NamedTensors& state, const NamedTensors& source, const LoadOptions& options,
                               std::string_view origin) {
  LoadResult result;
  for (const auto& [name, tensor] : state) {
    if (!offers(source, name, options)) {
      require<InputError>(options.allow_missing, origin, ": the tensor ", name, " is missing");
      result.missing.push_back(name);
      continue;
    }
    const Tensor& given = source.at(name);
    const bool fits = given.defined() && given.shape() == tensor.shape() &&
                      (given.dtype() == tensor.dtype() || (is_float(given.dtype()) && is_float(tensor.dtype())));
    require<InputError>(fits, origin, ": ", name, " must be ", tensor, ", got ", given);
    require(!tensor.overlaps_itself(), origin, ": cannot overwrite ", name, ", whose elements share memory");
  }
  for (const auto& [name, given] : source) {
    if (state.contains(name) || !offers(source, name, options)) continue;
    require<InputError>(options.allow_extra, origin, ": the tensor ", name, " is not expected");
    result.extra.push_back(name);
  }
  return result;
}

LoadResult load_state(const NamedTensors& state, const Safetensors& file, const LoadOptions& options) {
  NamedTensors stored;
  for (const std::string& name : file.names()) stored[name] = Tensor::placeholder(file.shape(name), {file.dtype(name)});
  LoadResult result = detail::match_state(state, stored, options, file.path().string());
  for (const auto& [name, tensor] : state) {
    if (offers(stored, name, options)) assign(tensor, file.load(name));
  }
  return result;
}

LoadResult copy_state(const NamedTensors& state, const NamedTensors& source, const LoadOptions& options) {
  LoadResult result = detail::match_state(state, source, options, "copy_state");
  NamedTensors staged;
  for (const auto& [name, tensor] : state) {
    if (offers(source, name, options)) staged[name] = source.at(name).detached().copy(tensor.options());
  }
  for (const auto& [name, values] : staged) assign(state.at(name), values);
  return result;
}

NamedTensors take_if(NamedTensors& tensors, const std::function<bool(std::string_view, const Tensor&)>& chosen) {
  NamedTensors taken;
  for (const auto& [name, tensor] : tensors) {
    if (chosen(name, tensor)) taken[name] = tensor;
  }
  for (const auto& [name, tensor] : taken) tensors.erase(name);
  return taken;
}

}  // namespace pb
