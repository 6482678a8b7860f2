// Causal attention with rotary positions and grouped heads, as in Llama.
#pragma once

#include <pullback/lm/mixer.h>

namespace pb::lm {

class AttentionMixer : public Mixer {
 public:
  AttentionMixer(const DecoderConfig& config, TensorOptions options);
  Tensor operator()(const Tensor& x, const MixerContext& context) const override;

 private:
  Index head_size_, window_;
  Child<Linear> q_proj_, k_proj_, v_proj_, o_proj_;
};

}  // namespace pb::lm
