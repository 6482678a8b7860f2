// What the mixers on the delta rule, `kda` and `gdn`, have in common. Internal.
#pragma once

#include <pullback/lm/mixer.h>
#include <pullback/ops/gated_kda.h>
#include <pullback/ops/kda_qkv.h>

namespace pb::lm {

/// Initial weights.
Tensor draw_taps(const Shape& shape, TensorOptions options);
Tensor draw_a_log(const Shape& shape, TensorOptions options);
Tensor draw_dt_bias(const Shape& shape, TensorOptions options);

/// `kda_qkv` with the three `weights`. In generation the cache keeps the last inputs, which the next tokens see.
KdaQkvResult convolve_qkv(const Tensor& stacked, const std::vector<Tensor>& weights, Index key_size, Index value_size,
                          const MixerContext& context);

/// The output of `gated_kda`. In generation the cache keeps the state.
Tensor run_delta_rule(const KdaQkvResult& heads, const KdaGateInputs& decay, const Tensor& beta,
                      const MixerContext& context);

/// A module that only holds a `weight`.
struct LoneWeight : Module {
  LoneWeight(const Site& site, const Shape& shape, Initial initial)
      : weight(parameter("weight", site.source.weight(site.prefix + "weight", shape, initial))) {}

  Tensor weight;
};

}  // namespace pb::lm
