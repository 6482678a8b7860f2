#include <pullback/lm/presets.h>

namespace pb::lm {
namespace {

/// Heads have 64 channels, which suits the GPU's attention kernels.
DecoderConfig llama(Index vocabulary, Index width, Index ffn, std::size_t depth, Index context) {
  return {vocabulary, width, ffn, width / 64, width / 64, 64, std::vector<std::string>(depth, "attention"), context};
}

}  // namespace

const std::vector<Preset>& presets() {
  static const std::vector<Preset> all{
      {.name = "tiny",
       .model = llama(256, 128, 384, 2, 128),
       .batch = 16,
       .steps = 800,
       .warmup = 20,
       .save_every = 200,
       .lr = 1.5e-3},
      {.name = "llama-124m",
       .model = llama(50304, 768, 2048, 12, 1024),
       .batch = 16,
       .steps = 1000,
       .warmup = 100,
       .save_every = 1000,
       .lr = 6e-4},
  };
  return all;
}

const Preset& preset(std::string_view name) {
  std::vector<std::string> names;
  for (const Preset& known : presets()) {
    if (known.name == name) return known;
    names.push_back(known.name);
  }
  fail<InputError>("there is no preset \"", name, "\"; the presets are ", comma_separated(names));
}

}  // namespace pb::lm
