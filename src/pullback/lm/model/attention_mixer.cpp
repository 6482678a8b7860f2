#include <pullback/lm/attention_mixer.h>
#include <pullback/ops/split_rope.h>

namespace pb::lm {

AttentionMixer::AttentionMixer(const Site& site)
    : heads_(site.config.heads),
      kv_heads_(site.config.kv_heads),
      head_size_(site.config.head_size),
      window_(site.config.context) {
  const DecoderConfig& c = site.config;
  q_proj_ = input_projection(site, "q_proj", c.heads * head_size_, c.qkv_bias);
  k_proj_ = input_projection(site, "k_proj", c.kv_heads * head_size_, c.qkv_bias);
  v_proj_ = input_projection(site, "v_proj", c.kv_heads * head_size_, c.qkv_bias);
  o_proj_ = output_projection(site, "o_proj", c.heads * head_size_, c.output_bias);
  if (c.qk_norm) {
    q_norm_ = norm(site, "q_norm", head_size_);
    k_norm_ = norm(site, "k_norm", head_size_);
  }
}

Tensor AttentionMixer::operator()(const Tensor& x, const MixerContext& context) const {
  const RopeTables tables = context.rope->rows(context.start, x.size(1), head_size_);
  const QkNorm head_norm = q_norm_ ? QkNorm{q_norm_->weight, k_norm_->weight, q_norm_->eps} : QkNorm{};
  const auto [q, k, v] = split_rope(project_together(x, {q_proj_, k_proj_, v_proj_}), heads_, kv_heads_, tables,
                                    {context.packing.positions}, head_norm);
  return o_proj_(attend(q, k, v, context, window_));
}

}  // namespace pb::lm
