#include <pullback/lm/attention_mixer.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/view.h>

namespace pb::lm {
namespace {

/// Writes `fresh` after the first `start` tokens of `kept`, and returns all of them. Doubling the room when it runs
/// out keeps the cost of a token constant.
Tensor append(Tensor& kept, const Tensor& fresh, Index start) {
  const Index length = start + fresh.size(1);
  if (!kept.defined() || kept.size(1) < length) {
    Shape shape = fresh.shape();
    shape[1] = 2 * length;
    const Tensor larger = empty(shape, fresh.options());
    if (start > 0) assign(larger.narrowed(1, 0, start), kept.narrowed(1, 0, start));
    kept = larger;
  }
  assign(kept.narrowed(1, start, fresh.size(1)), fresh);
  return kept.narrowed(1, 0, length);
}

}  // namespace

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
  const Index batch = x.size(0), length = x.size(1);
  const auto heads = [&](const Tensor& flat) {
    return reshape(flat, {batch, length, flat.cols() / head_size_, head_size_});
  };
  const RopeTables tables = context.rope->rows(context.start, length, head_size_);
  const auto rotated = [&](const Tensor& flat, const Child<RmsNorm>& head_norm) {
    return rope(head_norm ? head_norm(heads(flat)) : heads(flat), tables, {context.packing.positions});
  };
  const Tensor q = rotated(q_proj_(x), q_norm_);
  Tensor k = rotated(k_proj_(x), k_norm_), v = heads(v_proj_(x));
  if (context.state) {
    k = append((*context.state)["keys"], k, context.start);
    v = append((*context.state)["values"], v, context.start);
  }
  const Tensor mixed = attention(
      q, k, v, {.causal = true, .window = k.size(1) > window_ ? window_ : 0, .cu_seqlens = context.packing.cu_seqlens});
  return o_proj_(reshape(mixed, {batch, length, q.size(2) * head_size_}));
}

}  // namespace pb::lm
