// Stretching rotary positions over a longer context (Peng et al., "YaRN"), as transformers does for DeepSeek's models.
#pragma once

#include <pullback/core/dtype.h>

#include <compare>

namespace pb::lm {

/// Pairs that turn more than `beta_fast` times in `original_context` tokens are left alone, those that turn fewer than
/// `beta_slow` times are slowed by `factor`, and those between are blended.
struct Yarn {
  double factor = 1;
  Index original_context = 4096;
  double beta_fast = 32, beta_slow = 1;
  double mscale = 1, mscale_all_dim = 1;

  /// What the frequency of one pair is multiplied by.
  double slowing(Index pair, Index rotary_size, double theta) const;
  /// What cos and sin are multiplied by.
  double table_gain() const;
  /// What the scale of the attention scores is multiplied by.
  double score_gain() const;

  friend auto operator<=>(const Yarn&, const Yarn&) = default;
};

}  // namespace pb::lm
