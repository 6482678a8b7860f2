#include <pullback/lm/attention_mixer.h>
#include <pullback/lm/gdn_mixer.h>
#include <pullback/lm/kda_mixer.h>
#include <pullback/lm/mla_mixer.h>
#include <pullback/lm/nsa_mixer.h>
#include <pullback/lm/ttt_mixer.h>
#include <pullback/ops/gated_attention.h>
#include <pullback/ops/view.h>

namespace pb::lm {

Tensor append_to_kv_cache(Tensor& kept, const Tensor& fresh, Index start) {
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

Tensor as_heads(const Tensor& flat, Index size, Location where) {
  return reshape(flat, {flat.size(0), flat.size(1), flat.cols() / size, size}, where);
}

KeysValues join_kv_cache(const KeysValues& fresh, const MixerContext& context) {
  if (!context.cache) return fresh;
  return {append_to_kv_cache((*context.cache)["keys"], fresh.k, context.start),
          append_to_kv_cache((*context.cache)["values"], fresh.v, context.start)};
}

Tensor attend(const Tensor& q, const Tensor& k, const Tensor& v, const MixerContext& context, Index window,
              std::optional<double> scale, double dropout, const Tensor& gate) {
  const KeysValues all = join_kv_cache({k, v}, context);
  const AttentionOptions options{.causal = true,
                                 .window = all.k.size(1) > window ? window : 0,
                                 .scale = scale,
                                 .cu_seqlens = context.packing.cu_seqlens,
                                 .dropout = dropout};
  const Tensor mixed =
      gate.defined() ? gated_attention(q, all.k, all.v, gate, options) : attention(q, all.k, all.v, options);
  return reshape(mixed, {q.size(0), q.size(1), q.size(2) * v.cols()});
}

std::shared_ptr<Mixer> make_mixer(const Site& site, const MixerConfig& config) {
  return make_part<Mixer>(site, config);
}

}  // namespace pb::lm
