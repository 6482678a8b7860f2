#include <pullback/lm/mla_mixer.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/mla.h>
#include <pullback/ops/mla_attention.h>
#include <pullback/ops/view.h>

#include <cmath>

namespace pb::lm {

MlaMixer::MlaMixer(const Site& site, const MlaConfig& config) : config_(config) {
  constexpr double latent_eps = 1e-6;  // whatever the decoder's own norms use
  const MlaConfig& m = config_;
  const Index queries = m.heads * (m.nope_size + m.rope_size);
  if (m.query_rank > 0) {
    q_a_proj_ = input_projection(site, "q_a_proj", m.query_rank);
    q_a_norm_ = norm(site, "q_a_layernorm", m.query_rank, latent_eps);
    q_proj_ = inner_projection(site, "q_b_proj", m.query_rank, queries);
  } else {
    q_proj_ = input_projection(site, "q_proj", queries);
  }
  kv_a_proj_ = input_projection(site, "kv_a_proj_with_mqa", m.kv_rank + m.rope_size);
  kv_a_norm_ = norm(site, "kv_a_layernorm", m.kv_rank, latent_eps);
  kv_b_proj_ = inner_projection(site, "kv_b_proj", m.kv_rank, m.kv_heads * (m.nope_size + m.value_size));
  o_proj_ = output_projection(site, "o_proj", m.heads * m.value_size);
}

Tensor MlaMixer::operator()(const Tensor& x, const MixerContext& context) const {
  const MlaConfig& m = config_;
  const Index key_size = m.nope_size + m.rope_size;
  const RopeTables tables =
      m.rotary ? context.rope->rows(context.start, x.size(1), m.rope_size, m.rope()) : RopeTables();
  const Tensor positions = m.rotary ? context.packing.positions : Tensor();

  // A full-rank query has a product of its own, since a split would copy its large gradient.
  const std::vector<Tensor> parts =
      q_a_proj_ ? split(project_together(x, {kv_a_proj_, q_a_proj_}), {m.kv_rank, m.rope_size, m.query_rank}, -1)
                : split(kv_a_proj_(x), {m.kv_rank, m.rope_size}, -1);
  Tensor q = as_heads(q_proj_(q_a_proj_ ? q_a_norm_(parts[2]) : x), key_size);
  if (m.rotary) q = mla_q_rope_(q, m.nope_size, tables, positions);
  const Tensor expanded = as_heads(kv_b_proj_(kv_a_norm_(parts[0])), m.nope_size + m.value_size);
  const double scale = (m.yarn ? m.yarn->score_gain() : 1) / std::sqrt(static_cast<double>(key_size));
  if (context.cache) {  // the KV cache holds whole keys
    const auto [k, v] = mla_kv_assemble(expanded, parts[1], m.nope_size, tables, positions);
    return o_proj_(attend(q, k, v, context, m.window, scale), context.residual);
  }
  const Tensor k_pe = m.rotary ? squeeze(mla_q_rope(unsqueeze(parts[1], 2), 0, tables, positions), 2) : parts[1];
  const Tensor mixed =
      mla_attention(q, expanded, k_pe,
                    {.causal = true, .window = m.window, .scale = scale, .cu_seqlens = context.packing.cu_seqlens});
  return o_proj_(reshape(mixed, {x.size(0), x.size(1), q.size(2) * m.value_size}), context.residual);
}

}  // namespace pb::lm
