#include <pullback/nn/state.h>

namespace pb {
namespace {

bool offers(const NamedTensors& source, const std::string& name, const LoadOptions& options) {
  return source.contains(name) && !(options.ignored && options.ignored(name));
}

bool holds_zeros(const Tensor& tensor) {
  const auto* bytes = static_cast<const char*>(tensor.address());
  return std::all_of(bytes, bytes + tensor.bytes(), [](char byte) { return byte == 0; });
}

/// Format 1 has one count, steps.GROUP, where an optimiser now has steps.GROUP.NAME for each parameter. Takes those out
/// of `stored`, and returns the parameters' own: the group's, or 0 where AdamW's v shows that there was no update yet.
NamedTensors migrate_step_counts(const NamedTensors& state, NamedTensors& stored, const Safetensors& file) {
  NamedTensors counts;
  for (const std::string& name : file.names()) {
    const std::size_t word = name.rfind("steps.");
    const bool is_count = word != std::string::npos && stored.at(name).rank() == 0 &&
                          file.dtype(name) == DType::int64 &&
                          name.find_first_not_of("0123456789", word + 6) == std::string::npos;
    if (!is_count || state.contains(name)) continue;
    const auto first_of = [&](const std::string& prefix) {
      const auto found = state.lower_bound(prefix);
      return found != state.end() && found->first.starts_with(prefix) ? found : state.end();
    };
    const auto any_count = first_of(name.substr(0, word + 6));
    if (any_count == state.end() || stored.contains(any_count->first)) continue;
    stored.erase(name);
    for (auto own = first_of(name + '.'); own != state.end() && own->first.starts_with(name + '.'); ++own) {
      const std::string v = text(name.substr(0, word), 'v', own->first.substr(name.size()));
      const bool is_new = state.contains(v) && (!stored.contains(v) || holds_zeros(file.load(v)));
      counts[own->first] = is_new ? zeros({}, {DType::int64}) : file.load(name);
    }
  }
  stored.insert(counts.begin(), counts.end());
  return counts;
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
  const NamedTensors migrated = migrate_step_counts(state, stored, file);
  LoadResult result = detail::match_state(state, stored, options, file.path().string());
  for (const auto& [name, tensor] : state) {
    if (offers(stored, name, options)) assign(tensor, migrated.contains(name) ? migrated.at(name) : file.load(name));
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
