#include <pullback/lm/attention_mixer.h>
#include <pullback/ops/split_rope.h>

namespace pb::lm {

AttentionMixer::AttentionMixer(const Site& site, const AttentionConfig& config) : config_(config) {
  const AttentionConfig& c = config_;
  q_proj_ = input_projection(site, "q_proj", c.heads * c.head_size, c.qkv_bias);
  k_proj_ = input_projection(site, "k_proj", c.kv_heads * c.head_size, c.qkv_bias);
  v_proj_ = input_projection(site, "v_proj", c.kv_heads * c.head_size, c.qkv_bias);
  o_proj_ = output_projection(site, "o_proj", c.heads * c.head_size, c.output_bias);
  if (c.qk_norm) {
    q_norm_ = norm(site, "q_norm", c.head_size);
    k_norm_ = norm(site, "k_norm", c.head_size);
  }
}

Tensor AttentionMixer::operator()(const Tensor& x, const MixerContext& context) const {
  const AttentionConfig& c = config_;
  const RopeTables tables = context.rope->rows(context.start, x.size(1), c.head_size, c.rope);
  const QkNorm head_norm = q_norm_ ? QkNorm{q_norm_->weight, k_norm_->weight, q_norm_->eps} : QkNorm{};
  const auto [q, k, v] = split_rope(project_together(x, {q_proj_, k_proj_, v_proj_}), c.heads, c.kv_heads, tables,
                                    {context.packing.positions}, head_norm);
  return o_proj_(attend(q, k, v, context, c.window, {}, is_training() ? c.dropout : 0));
}

}  // namespace pb::lm
