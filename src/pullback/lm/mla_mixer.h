// Multi-head latent attention (DeepSeek-AI, "DeepSeek-V2"): keys and values come from one narrow vector for each token.
#pragma once

#include <pullback/lm/mixer.h>

namespace pb::lm {

class MlaMixer : public Mixer {
 public:
  MlaMixer(const Site& site, const MlaConfig& config);
  Tensor operator()(const Tensor& x, const MixerContext& context) const override;

 private:
  MlaConfig config_;
  Child<Projection> q_a_proj_, q_proj_, kv_a_proj_, kv_b_proj_, o_proj_;  // with a query rank, q_proj_ is q_b_proj
  Child<RmsNorm> q_a_norm_, kv_a_norm_;
};

}  // namespace pb::lm
