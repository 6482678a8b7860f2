// Kimi Delta Attention (Kimi Team, "Kimi Linear"): each head remembers the earlier tokens in a state of fixed size.
#pragma once

#include <pullback/lm/mixer.h>

namespace pb::lm {

class KdaMixer : public Mixer {
 public:
  KdaMixer(const Site& site, const KdaConfig& config);
  Tensor operator()(const Tensor& x, const MixerContext& context) const override;

 private:
  class GatedNorm;

  KdaConfig config_;
  Child<Projection> q_proj_, k_proj_, v_proj_, b_proj_, o_proj_;
  Child<Projection> f_a_proj_, f_b_proj_, g_a_proj_, g_b_proj_;  // of the decay, and of the output's gate
  std::vector<Tensor> conv_weights_;                             // of q, k and v
  Child<GatedNorm> o_norm_;
  Tensor a_log_, dt_bias_;
};

}  // namespace pb::lm
