#include <pullback/lm/model/delta_rule.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/random.h>
#include <pullback/ops/unary.h>

#include <cmath>

namespace pb::lm {

Tensor draw_taps(const Shape& shape, TensorOptions options) { return uniform(shape, options, -0.5, 0.5); }

Tensor draw_a_log(const Shape& shape, TensorOptions options) { return log(uniform(shape, options, 1, 16)); }

/// The bias whose softplus is log-uniform from 0.001 to 0.1.
Tensor draw_dt_bias(const Shape& shape, TensorOptions options) {
  std::vector<double> values = uniform(shape, options, std::log(0.001), std::log(0.1)).to_vector();
  for (double& value : values) value = std::log(std::expm1(std::exp(value)));
  return tensor(values, shape).copy(options);
}

KdaQkvResult convolve_qkv(const Tensor& stacked, const std::vector<Tensor>& weights, Index key_size, Index value_size,
                          const MixerContext& context) {
  const auto apply = [&](const Tensor& inputs) {
    return kda_qkv(inputs, weights[0], weights[1], weights[2], {key_size, value_size, context.packing.cu_seqlens});
  };
  const Index earlier = weights[0].cols() - 1;
  if (!context.cache || earlier == 0) return apply(stacked);

  Tensor& last = (*context.cache)["inputs"];
  if (!last.defined()) last = zeros({stacked.size(0), earlier, stacked.cols()}, stacked.options());
  const Tensor joined = concat({last, stacked}, 1);
  last = joined.narrowed(1, stacked.size(1), earlier).copy();
  const auto fresh = [&](const Tensor& all) { return all.narrowed(1, earlier, stacked.size(1)); };
  const auto [q, k, v] = apply(joined);
  return {fresh(q), fresh(k), fresh(v)};
}

Tensor run_delta_rule(const KdaQkvResult& heads, const KdaGateInputs& decay, const Tensor& beta,
                      const MixerContext& context) {
  KdaOptions options{.cu_seqlens = context.packing.cu_seqlens};
  if (context.cache) options.initial_state = (*context.cache)["state"];
  const KdaResult made = gated_kda(heads.q, heads.k, heads.v, decay, beta, options);
  if (context.cache) (*context.cache)["state"] = made.final_state;
  return made.o;
}

}  // namespace pb::lm
