#include <pullback/lm/model/config.h>
#include <pullback/nn/ttt_layer.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/kda.h>

#include <bit>
#include <cfloat>
#include <cmath>

namespace pb::lm {
namespace {

constexpr Index largest = DecoderConfig::max_size;

void check_mla(const MlaConfig& m, double theta) {
  for (const auto& [name, size, least] : {std::tuple{"query_rank", m.query_rank, 0},
                                          {"kv_rank", m.kv_rank, 1},
                                          {"nope_size", m.nope_size, 0},
                                          {"rope_size", m.rope_size, 2},
                                          {"value_size", m.value_size, 1}}) {
    require<InputError>(size >= least && size <= largest, "decoder: mla's ", name, " must be from ", least, " to ",
                        largest, ", got ", size);
  }
  constexpr Index widest = ops::Attention::max_head_size;
  require<InputError>(m.rope_size % 2 == 0, "decoder: mla's rope_size must be even, got ", m.rope_size);
  require<InputError>(m.nope_size + m.rope_size <= widest && m.value_size <= widest,
                      "decoder: mla's keys and values have at most ", widest, " channels, got ", m.nope_size, " + ",
                      m.rope_size, " and ", m.value_size);
  if (const auto& y = m.yarn) {
    require<InputError>(m.rotary && theta > 1, "decoder: yarn needs rotary positions, and rope_theta above 1");
    require<InputError>(y->factor >= 1 && y->original_context > 0 && y->beta_fast > y->beta_slow && y->beta_slow > 0 &&
                            y->mscale >= 0 && y->mscale_all_dim >= 0 &&
                            std::isfinite(y->factor + y->beta_fast + y->mscale + y->mscale_all_dim),
                        "decoder: yarn needs finite settings with factor >= 1, original_context > 0, beta_fast > "
                        "beta_slow > 0, and no negative mscale");
  }
}

void check_kda(const KdaConfig& m) {
  constexpr Index widest = ops::Kda::max_head_size;
  for (const auto& [name, size, most] : {std::tuple{"heads", m.heads, largest},
                                         {"value_heads", m.value_heads, largest},
                                         {"key_size", m.key_size, widest},
                                         {"value_size", m.value_size, widest}}) {
    require<InputError>(size >= 1 && size <= most, "decoder: kda's ", name, " must be from 1 to ", most, ", got ",
                        size);
  }
  require<InputError>(m.value_heads % m.heads == 0, "decoder: kda's value_heads (", m.value_heads,
                      ") must be a multiple of its heads (", m.heads, ")");
  const double bound = m.lower_bound.value_or(-1);
  require<InputError>(bound < 0 && bound >= -FLT_MAX, "decoder: kda's lower_bound must be negative and finite, got ",
                      bound);
}

void check_nsa(const NsaConfig& m, Index head_size) {
  for (const auto& [name, size, least] : {std::tuple{"block_size", m.block_size, 1},
                                          {"top_k", m.top_k, 1},
                                          {"init_blocks", m.init_blocks, 0},
                                          {"local_blocks", m.local_blocks, 0},
                                          {"window", m.window, 1}}) {
    require<InputError>(size >= least && size <= largest, "decoder: nsa's ", name, " must be from ", least, " to ",
                        largest, ", got ", size);
  }
  require<InputError>(m.init_blocks + m.local_blocks <= m.top_k, "decoder: nsa's top_k (", m.top_k,
                      ") must be at least init_blocks + local_blocks (", m.init_blocks, " + ", m.local_blocks, ")");
  constexpr Index widest = ops::Attention::max_head_size;  // generation goes through `attention`
  require<InputError>(head_size <= widest, "decoder: nsa needs a head_size of at most ", widest, ", got ", head_size);
}

}  // namespace

MlaConfig mla_config(const DecoderConfig& c) {
  if (c.mla) return *c.mla;
  const Index kv_rank = std::clamp<Index>(c.width / 2, 1, 512), rope_size = round_up(c.head_size / 2, 2);
  if (c.head_size >= 128) return {.kv_rank = kv_rank, .nope_size = 128, .rope_size = 64, .value_size = 128};
  return {.kv_rank = kv_rank, .nope_size = c.head_size - rope_size, .rope_size = rope_size, .value_size = c.head_size};
}

KdaConfig kda_config(const DecoderConfig& c) {
  return c.kda.value_or(KdaConfig{c.heads, c.heads, c.head_size, c.head_size});
}

NsaConfig nsa_config(const DecoderConfig& c) {
  NsaConfig m = c.nsa.value_or(NsaConfig());
  if (c.nsa || c.context <= 0) return m;
  const auto thirty_second = static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(c.context / 32)));
  m.block_size = std::clamp<Index>(thirty_second, 16, m.block_size);  // 16, 32 and 64 have fast kernels
  m.top_k = std::clamp<Index>(c.context / 4 / m.block_size, 4, m.top_k);
  m.window = std::clamp<Index>(c.context / 4, 16, m.window);
  return m;
}

TttConfig ttt_config(const DecoderConfig& c) {
  TttConfig m = c.ttt.value_or(TttConfig());
  if (c.ttt || c.context <= 0) return m;
  const auto length = static_cast<Index>(std::bit_floor(static_cast<std::uint64_t>(c.context)));
  m.chunk_size = std::max<Index>({std::min(m.chunk_size, length / 4), length / 16, 1});
  return m;
}

TttLayerOptions ttt_layer_options(const DecoderConfig& config) {
  const TttConfig m = ttt_config(config);
  return {.head_size = config.head_size,
          .inter_multi = m.inter_multi,
          .base_lr = m.base_lr,
          .gate = m.gate,
          .context = false,
          .chunk_size = m.chunk_size,
          .muon_steps = m.muon_steps};
}

void check(const DecoderConfig& c) {
  for (const auto& [name, size] : {std::pair{"vocabulary", c.vocabulary},
                                   {"width", c.width},
                                   {"ffn", c.ffn},
                                   {"heads", c.heads},
                                   {"kv_heads", c.kv_heads},
                                   {"head_size", c.head_size},
                                   {"the number of layers", std::ssize(c.layers)}}) {
    require<InputError>(size > 0 && size <= largest, "decoder: ", name, " must be from 1 to ", largest, ", got ", size);
  }
  require<InputError>(c.heads % c.kv_heads == 0, "decoder: heads (", c.heads, ") must be a multiple of kv_heads (",
                      c.kv_heads, ")");
  require<InputError>(c.head_size % 2 == 0, "decoder: head_size must be even, got ", c.head_size);
  require<InputError>(c.context >= 0, "decoder: context must not be negative, got ", c.context);
  require<InputError>(c.norm_eps > 0 && c.rope_theta > 0, "decoder: norm_eps and rope_theta must be positive, got ",
                      c.norm_eps, " and ", c.rope_theta);
  if (const auto& s = c.rope_scaling) {
    require<InputError>(s->factor > 0 && s->high_turns > s->low_turns && s->original_context > 0,
                        "decoder: rope_scaling needs a positive factor and context, and high_turns above low_turns");
  }
  if (c.mla) check_mla(*c.mla, c.rope_theta);
  if (c.has_layer("kda")) check_kda(kda_config(c));
  if (c.has_layer("nsa")) check_nsa(nsa_config(c), c.head_size);
  if (c.has_layer("ttt")) pb::check(ttt_layer_options(c));
}

}  // namespace pb::lm
