#include <pullback/lm/ttt_mixer.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/swiglu.h>
#include <pullback/ops/unary.h>

#include <cmath>

namespace pb::lm {
namespace {

Tensor wide(const Tensor& x) { return to(x, widened(x.dtype())); }

Tensor column_norms(const Tensor& w) { return sqrt(sum(square(wide(w)), 1)); }

}  // namespace

TttMixer::TttMixer(const Site& site, const TttConfig& config)
    : config_(config),
      layer_(declare_parts(site), {.head_size = config.head_size,
                                   .inter_multi = config.inter_multi,
                                   .base_lr = config.base_lr,
                                   .gate = config.gate,
                                   .context = false,
                                   .chunk_size = config.chunk_size,
                                   .muon_steps = config.muon_steps}) {}

TttLayer::Parts TttMixer::declare_parts(const Site& site) {
  const Index heads = config_.heads, size = config_.head_size, hidden = size * config_.inter_multi;
  const auto fast = [&](const char* name, Index inputs, Index outputs) {
    const Initial initial{.deviation = std::sqrt(2 / static_cast<double>(inputs))};
    return parameter(name, site.source.weight(site.prefix + name, {heads, inputs, outputs}, initial));
  };
  return {.qkv = input_projection(site, "qkv", 3 * heads * size),
          .lr = input_projection(site, "lr", 3 * heads, true),
          .gate = config_.gate ? input_projection(site, "gate", heads * size) : Child<Projection>(),
          .out = output_projection(site, "out", heads * size),
          .norm = norm(site, "norm", size, TttLayer::eps),
          .w0 = fast("w0", size, hidden),
          .w1 = fast("w1", hidden, size),
          .w2 = fast("w2", size, hidden)};
}

Tensor TttMixer::operator()(const Tensor& x, const MixerContext& context) const {
  return context.cache ? decode(x, *context.cache) : layer_(x, {}, {}, context.packing.cu_seqlens).y;
}

Tensor TttMixer::decode(const Tensor& x, NamedTensors& cache) const {
  const auto [q, k, v, rates] = layer_.project(x);
  const bool is_first = !cache.contains("w0");
  const Index waiting = is_first ? 0 : cache.at("k").size(1), length = waiting + x.size(1);
  const Index whole = length - length % config_.chunk_size;
  // The prompt runs in the model's dtype, as in training. Later calls are wide, so that rounding does not add up.
  TttWeights w =
      is_first ? layer_.initial_state(x.size(0)) : TttWeights{cache.at("w0"), cache.at("w1"), cache.at("w2")};
  // Every call restores the first weights' column norms. Taken afresh, they would shrink a little with each chunk.
  if (is_first) cache = {{"n0", column_norms(w.w0)}, {"n1", column_norms(w.w1)}, {"n2", column_norms(w.w2)}};
  const auto whole_chunks = [&](const char* name, const Tensor& fresh) {
    const Tensor all = is_first ? fresh : concat({cache.at(name), wide(fresh)}, 1);
    cache[name] = wide(all.narrowed(1, whole, length - whole)).copy();
    return all.narrowed(1, 0, whole);
  };
  const Tensor keys = whole_chunks("k", k), values = whole_chunks("v", v);
  const TttRates lr{whole_chunks("lr0", rates.lr0), whole_chunks("lr1", rates.lr1), whole_chunks("lr2", rates.lr2)};

  std::vector<Tensor> outputs;
  const Index early = std::max<Index>(whole - waiting, 0);  // the new tokens that lie in whole chunks
  if (early > 0) {
    const Tensor queries = pad(to(q.narrowed(1, 0, early), keys.dtype()), 1, waiting, 0);
    const auto done = call(ops::Ttt{.q = queries,
                                    .k = keys,
                                    .v = values,
                                    .w0 = w.w0,
                                    .w1 = w.w1,
                                    .w2 = w.w2,
                                    .lr0 = lr.lr0,
                                    .lr1 = lr.lr1,
                                    .lr2 = lr.lr2,
                                    .chunk_size = config_.chunk_size,
                                    .muon_steps = config_.muon_steps,
                                    .n0 = cache.at("n0"),
                                    .n1 = cache.at("n1"),
                                    .n2 = cache.at("n2")});
    outputs.push_back(wide(done.o.narrowed(1, waiting, early)));
    w = {done.w0_out, done.w1_out, done.w2_out};
  }
  const Tensor w0 = cache["w0"] = wide(w.w0), w1 = cache["w1"] = wide(w.w1), w2 = cache["w2"] = wide(w.w2);
  const Tensor late = wide(q.narrowed(1, early, x.size(1) - early));
  outputs.push_back(matmul(swiglu(matmul(late, w0), matmul(late, w2)), w1));
  return layer_.output(to(concat(outputs, 1), x.dtype()), x);
}

}  // namespace pb::lm
