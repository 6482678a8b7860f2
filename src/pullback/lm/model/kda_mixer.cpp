#include <pullback/lm/kda_mixer.h>
#include <pullback/lm/model/delta_rule.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

namespace pb::lm {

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
    constexpr Index taps = 4;
    return child(name, LoneWeight(site.within(name), {channels, taps}, {.draw = draw_taps}))->weight;
  };
  const auto own = [&](const char* name, const Shape& shape, Initial initial) {
    return parameter(name, site.source.weight(site.prefix + name, shape, initial));
  };
  q_proj_ = input_projection(site, "q_proj", keys);
  k_proj_ = input_projection(site, "k_proj", keys);
  v_proj_ = input_projection(site, "v_proj", values);
  conv_weights_ = {conv("q_conv1d", keys), conv("k_conv1d", keys), conv("v_conv1d", values)};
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

Tensor KdaMixer::operator()(const Tensor& x, const MixerContext& context) const {
  const KdaConfig& m = config_;
  const KdaQkvResult heads =
      convolve_qkv(project_together(x, {q_proj_, k_proj_, v_proj_}), conv_weights_, m.key_size, m.value_size, context);
  const std::vector<Tensor> narrow =
      split(project_together(x, {f_a_proj_, g_a_proj_, b_proj_}), {m.value_size, m.value_size, m.value_heads}, -1);
  const Tensor &decay_code = narrow[0], &gate_code = narrow[1], &beta_logits = narrow[2];
  const KdaGateInputs decay{as_heads(f_b_proj_(decay_code), m.key_size), a_log_, dt_bias_, m.lower_bound};
  const Tensor o = run_delta_rule(heads, decay, sigmoid(beta_logits), context);
  const Tensor gated = o_norm_(o, as_heads(g_b_proj_(gate_code), m.value_size));
  return o_proj_(reshape(gated, {x.size(0), x.size(1), m.value_heads * m.value_size}), context.residual);
}

}  // namespace pb::lm
