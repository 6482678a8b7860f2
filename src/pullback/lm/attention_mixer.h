// Causal attention with rotary positions and grouped heads, as in Llama.
#pragma once

#include <pullback/lm/mixer.h>
#include <pullback/ops/split_rope.h>

namespace pb::lm {

class AttentionMixer : public Mixer {
 public:
  AttentionMixer(const Site& site, const AttentionConfig& config);
  Tensor operator()(const Tensor& x, const MixerContext& context) const override;

 private:
  /// The gate is undefined unless the layer has one.
  GatedSplitRopeResult heads(const Tensor& x, const MixerContext& context) const;

  AttentionConfig config_;
  std::vector<Child<Projection>> inputs_;  // side by side they give the queries, and any keys and values
  Child<Projection> o_proj_;
  Child<Norm> q_norm_, k_norm_;
  NormConfig norms_;
};

}  // namespace pb::lm
