#include <pullback/lm/gdn_mixer.h>
#include <pullback/lm/model/delta_rule.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/norm.h>
#include <pullback/ops/unary.h>
#include <pullback/ops/view.h>

namespace pb::lm {

GdnMixer::GdnMixer(const Site& site, const GdnConfig& config) : config_(config), eps_(site.norms.eps) {
  const GdnConfig& m = config_;
  const Index values = m.value_heads * m.value_size, channels = 2 * m.heads * m.key_size + values;
  const auto weight_of = [&](const char* name, const Shape& shape, Initial initial) {
    return child(name, LoneWeight(site.within(name), shape, initial))->weight;
  };
  const auto of_each_head = [&](const char* name, decltype(Initial::draw) draw) {
    return parameter(name, site.source.weight(site.prefix + name, {m.value_heads}, {.draw = draw, .wide = true}));
  };
  qkv_proj_ = input_projection(site, "in_proj_qkv", channels);
  z_proj_ = input_projection(site, "in_proj_z", values);
  a_proj_ = input_projection(site, "in_proj_a", m.value_heads);
  b_proj_ = input_projection(site, "in_proj_b", m.value_heads);
  conv_weight_ = weight_of("conv1d", {channels, 1, m.conv_size}, {.draw = draw_taps});
  a_log_ = of_each_head("A_log", draw_a_log);
  dt_bias_ = of_each_head("dt_bias", draw_dt_bias);
  norm_weight_ = weight_of("norm", {m.value_size}, {.mean = 1, .wide = true});  // never zero-centered
  out_proj_ = output_projection(site, "out_proj", values);
}

Tensor GdnMixer::operator()(const Tensor& x, const MixerContext& context) const {
  const GdnConfig& m = config_;
  const Index keys = m.heads * m.key_size, values = m.value_heads * m.value_size;
  const std::vector<Tensor> taps = split(squeeze(conv_weight_, 1), {keys, keys, values}, 0);
  const KdaQkvResult heads = convolve_qkv(qkv_proj_(x), taps, m.key_size, m.value_size, context);

  // These have a GEMM of their own, so that splitting its output does not copy the gradient of q, k and v.
  const std::vector<Tensor> parts =
      split(project_together(x, {z_proj_, a_proj_, b_proj_}), {values, m.value_heads, m.value_heads}, -1);
  const Tensor &gate = parts[0], &decay_logits = parts[1], &beta_logits = parts[2];
  const KdaGateInputs decay{unsqueeze(decay_logits, -1), a_log_, unsqueeze(dt_bias_, -1)};
  const Tensor o = run_delta_rule(heads, decay, sigmoid(beta_logits), context);
  const Tensor gated = gated_rms_norm(o, as_heads(gate, m.value_size), norm_weight_, {.eps = eps_, .silu = true});
  return out_proj_(reshape(gated, gate.shape()), context.residual);
}

}  // namespace pb::lm
