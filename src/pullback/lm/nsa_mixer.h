// Native Sparse Attention (Yuan et al., "Native Sparse Attention"): a query reads a summary of each block of tokens,
// the few blocks whose summaries it weighs most, and a window of the latest tokens.
#pragma once

#include <pullback/lm/mixer.h>

namespace pb::lm {

class NsaMixer : public Mixer {
 public:
  NsaMixer(const Site& site, const NsaConfig& config);
  Tensor operator()(const Tensor& x, const MixerContext& context) const override;

 private:
  class Compressor;

  NsaConfig config_;
  Child<Projection> q_proj_, k_cmp_, v_cmp_, k_slc_, v_slc_, k_win_, v_win_, gate_, out_proj_;
  Child<Compressor> comp_k_, comp_v_;
};

}  // namespace pb::lm
