#include <pullback/lm/attention_mixer.h>
#include <pullback/ops/split_rope.h>

namespace pb::lm {
namespace {

/// Of the queries with their gates, and then of the keys and the values that the layer projects itself.
std::vector<Index> projected_widths(const AttentionConfig& c) {
  std::vector<Index> widths{(c.output_gate ? 2 : 1) * c.heads * c.head_size};
  if (!c.kv_source) widths.resize(c.keys_as_values ? 2 : 3, c.kv_heads * c.head_size);
  return widths;
}

}  // namespace

AttentionMixer::AttentionMixer(const Site& site, const AttentionConfig& config) : config_(config), norms_(site.norms) {
  const AttentionConfig& c = config_;
  const std::vector<Index> widths = projected_widths(c);
  if (c.fused_qkv) {
    inputs_.push_back(input_projection(site, "qkv_proj", widths[0] + widths[1] + widths[2], c.qkv_bias));
  } else {
    constexpr std::array names{"q_proj", "k_proj", "v_proj"};
    for (const Index width : widths)
      inputs_.push_back(input_projection(site, names[inputs_.size()], width, c.qkv_bias));
  }
  o_proj_ = output_projection(site, "o_proj", c.heads * c.head_size, c.output_bias);
  if (c.qk_norm) q_norm_ = site_norm(site, "q_norm", c.head_size);
  if (c.qk_norm && !c.kv_source) k_norm_ = site_norm(site, "k_norm", c.head_size);
}

GatedSplitRopeResult AttentionMixer::heads(const Tensor& x, const MixerContext& context) const {
  const AttentionConfig& c = config_;
  const RopeOptions at{context.packing.positions};
  const RopeTables tables = context.rope->rows(context.start, x.size(1), c.rotary_size(), c.rope, at.positions);
  if (!c.qk_norm && !c.value_norm && !c.output_gate && !c.kv_source && !c.keys_as_values) {
    const auto [q, k, v] = project_qkv(x, inputs_, c.heads, c.kv_heads, tables, at.positions);
    return {q, k, v, {}};
  }
  const Tensor stacked = inputs_.size() == 1 ? inputs_[0](x) : project_together(x, inputs_);
  const HeadLayout layout = c.kv_source
                                ? HeadLayout{c.heads, 0, HeadParts::q}
                                : HeadLayout{c.heads, c.kv_heads, c.keys_as_values ? HeadParts::qk : HeadParts::qkv};
  const auto weight = [](const Child<Norm>& of) { return of ? of->weight : Tensor(); };
  const QkNorm head_norms{weight(q_norm_), weight(k_norm_), norms_.eps, c.qk_norm && norms_.zero_centered,
                          c.value_norm && !c.kv_source};
  if (c.output_gate) return gated_split_rope(stacked, layout, tables, at, head_norms);
  const auto [q, k, v] = split_rope(stacked, layout, tables, at, head_norms);
  return {q, k, v, {}};
}

Tensor AttentionMixer::operator()(const Tensor& x, const MixerContext& context) const {
  const AttentionConfig& c = config_;
  require(!c.kv_source || context.shared, "attention: a layer with a kv_source needs the context's shared keys");
  const auto [q, k, v, gate] = heads(x, context);
  const KeysValues all = c.kv_source ? *context.shared : join_kv_cache({k, v}, context);
  if (context.shared) *context.shared = all;
  return o_proj_(
      attend(q, all.k, all.v, {.packing = context.packing}, c.window, c.scale, is_training() ? c.dropout : 0, gate),
      context.residual);
}

}  // namespace pb::lm
