// Writing a safetensors file that is larger than memory.
#pragma once

#include <pullback/io/safetensors.h>

namespace pb {

/// `save_safetensors` for tensors that are made one at a time. Only the names, shapes and dtypes of `tensors` are read,
/// so they may be placeholders; `produce` is called once for each.
void stream_safetensors(const std::filesystem::path& path, const NamedTensors& tensors,
                        const std::function<Tensor(const std::string& name)>& produce, const Metadata& metadata = {});

}  // namespace pb
