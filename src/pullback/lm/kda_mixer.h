// Kimi Delta Attention (Kimi Team, "Kimi Linear"): each head remembers the earlier tokens in a state of fixed size.
#pragma once

#include <pullback/lm/mixer.h>
#include <pullback/ops/kda_qkv.h>

namespace pb::lm {

class KdaMixer : public Mixer {
 public:
  KdaMixer(const Site& site, const KdaConfig& config);
  Tensor operator()(const Tensor& x, const MixerContext& context) const override;

 private:
  class ShortConv;
  class GatedNorm;

  KdaQkvResult convolve(const Tensor& stacked, const MixerContext& context) const;

  KdaConfig config_;
  Child<Projection> q_proj_, k_proj_, v_proj_, b_proj_, o_proj_;
  Child<Projection> f_a_proj_, f_b_proj_, g_a_proj_, g_b_proj_;  // of the decay, and of the output's gate
  Child<ShortConv> q_conv_, k_conv_, v_conv_;
  Child<GatedNorm> o_norm_;
  Tensor a_log_, dt_bias_;
};

}  // namespace pb::lm
