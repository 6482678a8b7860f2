#include <pullback/core/error.h>
#include <pullback/lm/hub/other_weights.h>
#include <pullback/lm/text/strings.h>

#include <array>
#include <set>

namespace pb::lm {
namespace {

namespace fs = std::filesystem;

constexpr const char* pickle = "a pickle; convert it to safetensors";

/// By the end of the name. The first that a folder holds is reported, so those closest to being usable come first.
constexpr std::array<std::pair<std::string_view, const char*>, 9> weight_formats{{
    {".safetensors", "safetensors under another name; rename it, or fetch the index if it is a shard"},
    {".gguf", "a GGUF file; use the model's safetensors weights"},
    {".bin", pickle},
    {".pth", pickle},
    {".pt", pickle},
    {".ckpt", pickle},
    {".h5", "a Keras file; convert it to safetensors"},
    {".msgpack", "a Flax file; convert it to safetensors"},
    {".onnx", "an ONNX graph; use the model's safetensors weights"},
}};

}  // namespace

std::string other_weights(const fs::path& folder) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    names.insert(entry->path().filename());
  }
  names.erase("training_args.bin");  // transformers' Trainer leaves its settings beside the weights
  for (const auto& [ending, what] : weight_formats) {
    for (const std::string& name : names) {
      if (jinja::ascii_lower(name).ends_with(ending)) return text("\n  its ", name, " is ", what);
    }
  }
  return "";
}

}  // namespace pb::lm
