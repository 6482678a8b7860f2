// A causal `TttLayer` in a decoder. A token sees the chunks before its own, through the fast weights that they left.
#pragma once

#include <pullback/lm/mixer.h>
#include <pullback/nn/ttt_layer.h>

namespace pb::lm {

class TttMixer : public Mixer {
 public:
  TttMixer(const Site& site, const TttConfig& config);
  Tensor operator()(const Tensor& x, const MixerContext& context) const override;

 private:
  TttLayer::Parts declare_parts(const Site& site);
  /// In generation, `cache` holds the fast weights after the last complete chunk, and what they have yet to learn.
  Tensor decode(const Tensor& x, NamedTensors& cache) const;

  TttConfig config_;
  TttLayer layer_;
};

}  // namespace pb::lm
