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

AttentionMixer::AttentionMixer(const DecoderConfig& config, TensorOptions options)
    : head_size_(config.head_size),
      window_(config.context),
      q_proj_(child("q_proj", input_projection(config, config.heads * head_size_, options))),
      k_proj_(child("k_proj", input_projection(config, config.kv_heads * head_size_, options))),
      v_proj_(child("v_proj", input_projection(config, config.kv_heads * head_size_, options))),
      o_proj_(child("o_proj", output_projection(config, config.heads * head_size_, options))) {}

Tensor AttentionMixer::operator()(const Tensor& x, const MixerContext& context) const {
  const Index batch = x.size(0), length = x.size(1);
  const auto heads = [&](const Tensor& flat) {
    return reshape(flat, {batch, length, flat.cols() / head_size_, head_size_});
  };
  const RopeTables tables = context.rope->rows(context.start, length, head_size_);
  const Tensor q = rope(heads(q_proj_(x)), tables);
  Tensor k = rope(heads(k_proj_(x)), tables), v = heads(v_proj_(x));
  if (context.state) {
    k = append((*context.state)["keys"], k, context.start);
    v = append((*context.state)["values"], v, context.start);
  }
  const Tensor mixed = attention(q, k, v, {.causal = true, .window = k.size(1) > window_ ? window_ : 0});
  return o_proj_(reshape(mixed, {batch, length, q.size(2) * head_size_}));
}

}  // namespace pb::lm
