#include <pullback/lm/kda_mixer.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/gated_kda.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/random.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

#include <cmath>

namespace pb::lm {
namespace {

constexpr Index taps = 4;

Tensor draw_taps(const Shape& shape, TensorOptions options) { return uniform(shape, options, -0.5, 0.5); }

Tensor draw_a_log(const Shape& shape, TensorOptions options) { return log(uniform(shape, options, 1, 16)); }

/// The bias whose softplus is log-uniform from 0.001 to 0.1.
Tensor draw_dt_bias(const Shape& shape, TensorOptions options) {
  std::vector<double> values = uniform(shape, options, std::log(0.001), std::log(0.1)).to_vector();
  for (double& value : values) value = std::log(std::expm1(std::exp(value)));
  return tensor(values, shape).copy(options);
}

}  // namespace

class KdaMixer::ShortConv : public Module {
 public:
  ShortConv(const Site& site, Index channels)
      : weight(parameter("weight", site.source.weight(site.prefix + "weight", {channels, taps}, {.draw = draw_taps}))) {
  }

  Tensor weight;
};

class KdaMixer::GatedNorm : public Module {
 public:
  GatedNorm(const Site& site, Index size)
      : weight_(parameter("weight", site.source.weight(site.prefix + "weight", {size}, {.mean = 1}))) {}

  Tensor operator()(const Tensor& x, const Tensor& gate) const { return gated_rms_norm(x, gate, weight_); }

 private:
  Tensor weight_;
};

KdaMixer::KdaMixer(const Site& site, const KdaConfig& config) : config_(config) {
  const KdaConfig& m = config_;
  const Index keys = m.heads * m.key_size, values = m.value_heads * m.value_size;
  const auto conv = [&](const char* name, Index channels) {
    return child(name, ShortConv(site.within(name), channels));
  };
  const auto own = [&](const char* name, const Shape& shape, Initial initial) {
    return parameter(name, site.source.weight(site.prefix + name, shape, initial));
  };
  q_proj_ = input_projection(site, "q_proj", keys);
  k_proj_ = input_projection(site, "k_proj", keys);
  v_proj_ = input_projection(site, "v_proj", values);
  q_conv_ = conv("q_conv1d", keys);
  k_conv_ = conv("k_conv1d", keys);
  v_conv_ = conv("v_conv1d", values);
  f_a_proj_ = input_projection(site, "f_a_proj", m.value_size);
  f_b_proj_ = inner_projection(site, "f_b_proj", m.value_size, m.value_heads * m.key_size);
  a_log_ = own("A_log", {m.value_heads}, {.draw = m.lower_bound ? nullptr : draw_a_log, .wide = true});
  dt_bias_ = own("dt_bias", {m.value_heads, m.key_size}, {.draw = draw_dt_bias, .wide = true});
  b_proj_ = input_projection(site, "b_proj", m.value_heads);
  g_a_proj_ = input_projection(site, "g_a_proj", m.value_size);
  g_b_proj_ = inner_projection(site, "g_b_proj", m.value_size, values);
  o_norm_ = child("o_norm", GatedNorm(site.within("o_norm"), m.value_size));
  o_proj_ = inner_projection(site, "o_proj", values, site.decoder.width);  // not scaled by the depth, as in Kimi Linear
}

KdaQkvResult KdaMixer::convolve(const Tensor& stacked, const MixerContext& context) const {
  const auto apply = [&](const Tensor& inputs) {
    return kda_qkv(inputs, q_conv_->weight, k_conv_->weight, v_conv_->weight,
                   {config_.key_size, config_.value_size, context.packing.cu_seqlens});
  };
  if (!context.cache) return apply(stacked);

  // In generation, the cache keeps the last inputs, which the next call's first tokens see.
  Tensor& last = (*context.cache)["inputs"];
  if (!last.defined()) last = zeros({stacked.size(0), taps - 1, stacked.cols()}, stacked.options());
  const Tensor joined = concat({last, stacked}, 1);
  last = joined.narrowed(1, stacked.size(1), taps - 1).copy();
  const auto fresh = [&](const Tensor& all) { return all.narrowed(1, taps - 1, stacked.size(1)); };
  const auto [q, k, v] = apply(joined);
  return {fresh(q), fresh(k), fresh(v)};
}

Tensor KdaMixer::operator()(const Tensor& x, const MixerContext& context) const {
  const KdaConfig& m = config_;
  const auto [q, k, v] = convolve(project_together(x, {q_proj_, k_proj_, v_proj_}), context);
  const std::vector<Tensor> narrow =
      split(project_together(x, {f_a_proj_, g_a_proj_, b_proj_}), {m.value_size, m.value_size, m.value_heads}, -1);
  const Tensor &decay_code = narrow[0], &gate_code = narrow[1], &beta_logits = narrow[2];
  const KdaGateInputs decay{as_heads(f_b_proj_(decay_code), m.key_size), a_log_, dt_bias_, m.lower_bound};
  const Tensor beta = sigmoid(beta_logits);

  KdaOptions options{.cu_seqlens = context.packing.cu_seqlens};
  if (context.cache) options.initial_state = (*context.cache)["state"];
  const auto [o, state] = gated_kda(q, k, v, decay, beta, options);
  if (context.cache) (*context.cache)["state"] = state;

  const Tensor gated = o_norm_(o, as_heads(g_b_proj_(gate_code), m.value_size));
  return o_proj_(reshape(gated, {x.size(0), x.size(1), m.value_heads * m.value_size}));
}

}  // namespace pb::lm
