#include <pullback/lm/model/nsa_cache.h>
#include <pullback/lm/nsa_mixer.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/gather.h>
#include <pullback/ops/softmax.h>
#include <pullback/ops/view.h>

namespace pb::lm {
namespace {

/// Row t mod L of `table` [L, ...] for the positions t of a call's `count` tokens, as [count, 1, channels].
Tensor by_place_in_block(const Tensor& table, const MixerContext& context, Index count) {
  const Index size = table.size(0), channels = table.numel() / size;
  const Index first = context.start % size, blocks = ceil_div(first + count, size);
  const Tensor repeated = broadcast_to(reshape(table, {size, channels}), {blocks, size, channels});
  const Tensor rows = slice(reshape(repeated, {blocks * size, channels}), 0, first, first + count);
  const Tensor& positions = context.packing.positions;
  return reshape(positions.defined() ? embedding(rows, positions) : rows, {count, 1, channels});
}

}  // namespace

/// A block's summary is proj(sum_i w_i (y_i + intra_pos_i)), with w = softmax(pool_logits). That is linear, so this
/// gives each token L times its term of the sum, and the mean that `nsa` takes is the summary.
class NsaMixer::Compressor : public Block {
 public:
  Compressor(const Site& site, Index block_size, Index size)
      : intra_pos_(parameter("intra_pos", site.source.weight(site.prefix + "intra_pos", {block_size, size}, {}))),
        pool_logits_(parameter("pool_logits", site.source.weight(site.prefix + "pool_logits", {block_size}, {}))),
        proj_(inner_projection(site, "proj", size, size)) {}

  /// y is [B, T, heads, size].
  Tensor operator()(const Tensor& y, const MixerContext& context) const {
    const Tensor terms = proj_(y + by_place_in_block(intra_pos_, context, y.size(1)));
    return terms * by_place_in_block(softmax(pool_logits_) * pool_logits_.numel(), context, y.size(1));
  }

 private:
  Tensor intra_pos_, pool_logits_;
  Child<Projection> proj_;
};

NsaMixer::NsaMixer(const Site& site, const NsaConfig& config) : config_(config) {
  const NsaConfig& m = config_;
  const auto keys = [&](const char* name) { return input_projection(site, name, m.kv_heads * m.head_size); };
  const auto compressor = [&](const char* name) {
    return child(name, Compressor(site.within(name), m.block_size, m.head_size));
  };
  q_proj_ = input_projection(site, "q_proj", m.heads * m.head_size);
  k_cmp_ = keys("k_cmp");
  v_cmp_ = keys("v_cmp");
  k_slc_ = keys("k_slc");
  v_slc_ = keys("v_slc");
  k_win_ = keys("k_win");
  v_win_ = keys("v_win");
  comp_k_ = compressor("comp_k");
  comp_v_ = compressor("comp_v");
  gate_ = input_projection(site, "gate", m.heads * 3, true);
  out_proj_ = output_projection(site, "out_proj", m.heads * m.head_size);
}

Tensor NsaMixer::operator()(const Tensor& x, const MixerContext& context) const {
  const NsaConfig& m = config_;
  const auto heads = [&](const Child<Projection>& projection) { return as_heads(projection(x), m.head_size); };
  const Tensor q = heads(q_proj_), gate_logits = as_heads(gate_(x), 3);
  const NsaKeys keys{.kc = comp_k_(heads(k_cmp_), context),
                     .vc = comp_v_(heads(v_cmp_), context),
                     .ks = heads(k_slc_),
                     .vs = heads(v_slc_),
                     .kw = heads(k_win_),
                     .vw = heads(v_win_)};
  Tensor o;
  if (context.cache && context.start > 0) {
    o = NsaCache(m, *context.cache, context.start).attend(q, keys, gate_logits);
  } else {
    const Tensor& offsets = context.packing.cu_seqlens;
    const Tensor blocks = nsa_select(q, keys.kc, {m.block_size, m.top_k, m.init_blocks, m.local_blocks, {}, offsets});
    o = nsa(q, keys, gate_logits, blocks, {m.block_size, m.window, {}, offsets});
    if (context.cache) NsaCache(m, *context.cache, 0).add(keys);
  }
  return out_proj_(reshape(o, {x.size(0), x.size(1), o.size(2) * m.head_size}), context.residual);
}

}  // namespace pb::lm
