#include <pullback/lm/attention_mixer.h>

namespace pb::lm {

AttentionMixer::AttentionMixer(const Site& site) : head_size_(site.config.head_size), window_(site.config.context) {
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
  const auto rotated = [&](const Tensor& flat, const Child<RmsNorm>& head_norm) {
    const Tensor heads = as_heads(flat, head_size_);
    return rope(head_norm ? head_norm(heads) : heads, tables, {context.packing.positions});
  };
  const Tensor q = rotated(q_proj_(x), q_norm_), k = rotated(k_proj_(x), k_norm_);
  return o_proj_(attend(q, k, as_heads(v_proj_(x), head_size_), context, window_));
}

}  // namespace pb::lm
