// `nsa_select` and `nsa` for tokens that follow others, in generation.
#pragma once

#include <pullback/lm/mixer.h>
#include <pullback/ops/nsa.h>

namespace pb::lm {

/// Works on a mixer's `state`, which holds the summary of each complete block, the terms of the next summary, the
/// window, and every key and value that may be selected. A token reads length / block_size summaries, at most
/// top_k blocks, and the window.
class NsaCache {
 public:
  /// `state` holds `length` tokens.
  NsaCache(const NsaConfig& settings, NamedTensors& state, Index length)
      : settings_(settings), state_(state), length_(length) {}

  void add(const NsaKeys& keys);
  /// Adds the tokens one by one, and returns what `nsa` gives for them.
  Tensor attend(const Tensor& q, const NsaKeys& keys, const Tensor& gate_logits);

 private:
  Index complete_blocks() const { return length_ / settings_.block_size; }
  Tensor summaries(const char* name) const { return state_.at(name).narrowed(1, 0, complete_blocks()); }

  // These are for the newest token.
  Tensor attend_newest(const Tensor& q, const Tensor& gate_logits) const;
  Tensor selected_rows(const Tensor& q) const;

  NsaConfig settings_;
  NamedTensors& state_;
  Index length_;
};

}  // namespace pb::lm
