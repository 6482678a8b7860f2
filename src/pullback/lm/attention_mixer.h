// Causal attention with rotary positions and grouped heads, as in Llama.
#pragma once

#include <pullback/lm/mixer.h>

namespace pb::lm {

class AttentionMixer : public Mixer {
 public:
  AttentionMixer(const Site& site, const AttentionConfig& config);
  Tensor operator()(const Tensor& x, const MixerContext& context) const override;

 private:
  AttentionConfig config_;
  Child<Projection> q_proj_, k_proj_, v_proj_, o_proj_;
  Child<RmsNorm> q_norm_, k_norm_;  // both or neither
};

}  // namespace pb::lm
