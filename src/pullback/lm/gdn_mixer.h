// Gated DeltaNet (Yang et al., "Gated Delta Networks"), with the weights of Qwen3.5's linear attention.
#pragma once

#include <pullback/lm/mixer.h>

namespace pb::lm {

class GdnMixer : public Mixer {
 public:
  GdnMixer(const Site& site, const GdnConfig& config);
  Tensor operator()(const Tensor& x, const MixerContext& context) const override;

 private:
  GdnConfig config_;
  double eps_;
  Child<Projection> qkv_proj_, z_proj_, a_proj_, b_proj_, out_proj_;  // z gates the output, a decays and b writes
  Tensor conv_weight_, norm_weight_, a_log_, dt_bias_;
};

}  // namespace pb::lm
