#include <pullback/lm/model/config.h>
#include <pullback/lm/model/settings.h>

#include <algorithm>
#include <bit>
#include <tuple>

namespace pb::lm {
namespace {

Index power_of_two_within(Index size) { return static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(size))); }

void take_sizes(AttentionConfig& m, const DecoderConfig& c) {
  const Rope rope{c.rope_theta, c.rope_scaling};
  m = {c.heads, c.kv_heads, c.head_size, c.context, rope, c.qkv_bias, c.output_bias, c.qk_norm};
}

/// Heads of 64 channels become 32 + 32 and 64, and those of 128 or more become DeepSeek's 128 + 64 and 128: the GPU has
/// fast attention kernels for both.
void take_sizes(MlaConfig& m, const DecoderConfig& c) {
  require<InputError>(!c.rope_scaling, "decoder: mla layers take yarn, not rope_scaling");
  const bool is_wide = c.head_size >= 128;
  m.kv_rank = std::clamp<Index>(c.width / 2, 1, 512);
  m.rope_size = is_wide ? 64 : round_up(c.head_size / 2, 2);
  m.nope_size = is_wide ? 128 : c.head_size - m.rope_size;
  m.value_size = is_wide ? 128 : c.head_size;
  m = c.mla.value_or(m);
  std::tie(m.heads, m.kv_heads, m.window, m.rope_theta) = std::tie(c.heads, c.kv_heads, c.context, c.rope_theta);
}

void take_sizes(KdaConfig& m, const DecoderConfig& c) {
  m = c.kda.value_or(KdaConfig{c.heads, c.heads, c.head_size, c.head_size});
}

void take_sizes(GdnConfig& m, const DecoderConfig& c) { m = {c.heads, c.heads, c.head_size, c.head_size}; }

/// Below a context of 4096 the defaults shrink, so that the selection and the window each cover about a quarter of it.
void take_sizes(NsaConfig& m, const DecoderConfig& c) {
  if (c.context > 0) {
    m.block_size = std::clamp<Index>(power_of_two_within(c.context / 32), 16, m.block_size);  // these have fast kernels
    m.top_k = std::clamp<Index>(c.context / 4 / m.block_size, 4, m.top_k);
    m.window = std::clamp<Index>(c.context / 4, 16, m.window);
  }
  m = c.nsa.value_or(m);
  std::tie(m.heads, m.kv_heads, m.head_size) = std::tie(c.heads, c.kv_heads, c.head_size);
}

/// By default the context is cut into 4 to 31 chunks.
void take_sizes(TttConfig& m, const DecoderConfig& c) {
  if (c.context > 0) {
    const Index length = power_of_two_within(c.context);
    m.chunk_size = std::max<Index>({std::min(m.chunk_size, length / 4), length / 16, 1});
  }
  m = c.ttt.value_or(m);
  std::tie(m.heads, m.head_size) = std::tie(c.heads, c.head_size);
}

MixerConfig mixer_named(const std::string& name, const DecoderConfig& config) {
  for (MixerConfig& mixer : each_kind(MixerConfig())) {
    if (kind_of(mixer) != name) continue;
    std::visit([&](auto& held) { take_sizes(held, config); }, mixer);
    return mixer;
  }
  fail<InputError>("there is no layer \"", name, "\"; the layers are ", comma_separated(mixer_names()));
}

}  // namespace

Description describe(const DecoderConfig& c) {
  const NormConfig norm{c.norm_eps};
  Description d{.vocabulary = c.vocabulary, .width = c.width, .last_norm = norm, .tied = c.tied, .context = c.context};
  for (const std::string& name : c.layers)
    d.layers.push_back({mixer_named(name, c), MlpConfig{c.ffn, c.mlp_bias}, norm});
  return d;
}

std::vector<std::string> mixer_names() {
  std::vector<std::string> names;
  for (const MixerConfig& mixer : each_kind(MixerConfig())) names.push_back(kind_of(mixer));
  return names;
}

std::vector<std::string> parse_layers(std::string_view list) {
  std::vector<std::string> layers(1);
  for (const char c : list) {
    if (c == ',') layers.emplace_back();
    if (c != ',' && c != ' ') layers.back() += c;
  }
  return layers;
}

}  // namespace pb::lm
