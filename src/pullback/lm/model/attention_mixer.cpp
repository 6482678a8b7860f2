#include <pullback/lm/attention_mixer.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/split_rope.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

namespace pb::lm {
namespace {

/// Of the queries with their gates, and then of the keys and the values that the layer projects itself.
std::vector<Index> projected_widths(const AttentionConfig& c) {
  std::vector<Index> widths{(c.output_gate ? 2 : 1) * c.heads * c.head_size};
  if (!c.kv_source) widths.resize(c.keys_as_values ? 2 : 3, c.kv_heads * c.head_size);
  return widths;
}

}  // namespace

/// [B, T, heads, head_size] each. Only `q` is always defined.
struct AttentionMixer::Heads {
  Tensor q, k{}, v{}, gate{};
};

AttentionMixer::AttentionMixer(const Site& site, const AttentionConfig& config)
    : config_(config), eps_(site.norms.eps) {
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

AttentionMixer::Heads AttentionMixer::heads(const Tensor& x, const MixerContext& context) const {
  const AttentionConfig& c = config_;
  const RopeOptions at{context.packing.positions};
  const RopeTables tables = context.rope->rows(context.start, x.size(1), c.rotary_size(), c.rope, at.positions);
  const Tensor stacked = inputs_.size() == 1 ? inputs_[0](x) : project_together(x, inputs_);
  const bool fits_one_op = !c.output_gate && !c.keys_as_values && !c.kv_source && !(q_norm_ && q_norm_->zero_centered);
  if (fits_one_op) {
    const QkNorm head_norm = q_norm_ ? QkNorm{q_norm_->weight, k_norm_->weight, eps_} : QkNorm{};
    const auto [q, k, v] = split_rope(stacked, c.heads, c.kv_heads, tables, at, head_norm);
    return {q, k, v};
  }

  const auto turned = [&](const Tensor& part, const Child<Norm>& head_norm) {
    return rope(head_norm ? head_norm(part) : part, tables, at);
  };
  const std::vector<Tensor> parts = split(stacked, projected_widths(c), -1);
  std::vector<Tensor> queries{as_heads(parts[0], parts[0].cols() / c.heads), {}};
  if (c.output_gate) queries = split(queries[0], {c.head_size, c.head_size}, -1);
  const Tensor q = turned(queries[0], q_norm_);
  if (c.kv_source) return {.q = q, .gate = queries[1]};
  return {q, turned(as_heads(parts[1], c.head_size), k_norm_), as_heads(parts.back(), c.head_size), queries[1]};
}

Tensor AttentionMixer::operator()(const Tensor& x, const MixerContext& context) const {
  const AttentionConfig& c = config_;
  require(!c.kv_source || context.shared, "attention: a layer with a kv_source needs the context's shared keys");
  const auto [q, k, v, gate] = heads(x, context);
  const auto values = [&](const Tensor& raw) {
    return c.value_norm ? rms_norm(raw, ones({c.head_size}, raw.options()), eps_) : raw;
  };
  const KeysValues all = c.kv_source ? *context.shared : join_kv_cache({k, values(v)}, context);
  if (context.shared) *context.shared = all;
  const Tensor mixed =
      attend(q, all.k, all.v, {.packing = context.packing}, c.window, c.scale, is_training() ? c.dropout : 0);
  return o_proj_(gate.defined() ? mixed * reshape(sigmoid(gate), mixed.shape()) : mixed);
}

}  // namespace pb::lm
