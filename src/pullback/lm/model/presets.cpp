#include <pullback/lm/model/presets.h>

namespace pb::lm {
namespace {

/// Heads have 64 channels, which suits the GPU's attention kernels.
DecoderConfig llama(Index vocabulary, Index width, Index ffn, std::size_t depth, Index context) {
  return {vocabulary, width, ffn, width / 64, width / 64, 64, std::vector<std::string>(depth, "attention"), context};
}

/// Kimi Linear's layout, with dense MLPs. The decays of the kda layers tell the order of tokens, so nothing is rotated.
DecoderConfig hybrid_500m() {
  std::vector<std::string> layers;
  for (int group = 0; group < 6; ++group) layers.insert(layers.end(), {"kda", "kda", "kda", "mla"});
  return {.vocabulary = 32768,
          .width = 1024,
          .ffn = 2816,
          .heads = 16,
          .kv_heads = 16,
          .head_size = 128,
          .layers = std::move(layers),
          .context = 2048,
          .tied = false,
          .norm_eps = 1e-5,
          .mla = MlaConfig{.kv_rank = 512, .nope_size = 128, .rope_size = 64, .value_size = 128, .rotary = false}};
}

}  // namespace

const std::vector<Preset>& presets() {
  static const std::vector<Preset> all{
      {.name = "tiny", .model = llama(256, 128, 384, 2, 128), .batch = 16, .steps = 800, .warmup = 20, .lr = 1.5e-3},
      {.name = "llama-124m",
       .model = llama(50304, 768, 2048, 12, 1024),
       .batch = 16,
       .steps = 1000,
       .warmup = 100,
       .lr = 6e-4},
      {.name = "hybrid-500m", .model = hybrid_500m(), .batch = 8, .steps = 1000, .warmup = 100, .lr = 4e-4},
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
