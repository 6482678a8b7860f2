// Multi-head attention (Vaswani et al., "Attention is all you need"), with the tensors of torch.nn.MultiheadAttention.
#pragma once

#include <pullback/nn/layers.h>
#include <pullback/ops/attention.h>

namespace pb {

struct MultiheadAttentionOptions {
  double dropout = 0;  ///< Of the attention weights, while the module `is_training`.
  bool bias = true;
  std::optional<Index> key_width, value_width;  ///< By default, that of the queries.
};

/// Projects queries, keys and values, runs `attention` on their heads, and projects the result. The input projections
/// start as `xavier_uniform_`, and the biases at 0.
struct MultiheadAttention : Module {
  MultiheadAttention(Index width, Index heads, TensorOptions options = {}, const MultiheadAttentionOptions& layer = {},
                     Location where = {});

  /// Self-attention, from [B, T, width] to the same. `options` gives any masks; its `dropout` must stay 0.
  Tensor operator()(const Located& x, const AttentionOptions& options = {}) const;
  /// query is [B, Tq, width], as is the result; key is [B, Tk, key_width] and value [B, Tk, value_width].
  Tensor operator()(const Located& query, const Tensor& key, const Tensor& value,
                    const AttentionOptions& options = {}) const;

  Tensor in_proj_weight;  ///< [3 width, width], for queries, keys and values. If their widths differ, it is undefined,
  Tensor q_proj_weight, k_proj_weight, v_proj_weight;  ///< and each has its own.
  Tensor in_proj_bias;                                 ///< [3 width], or undefined.
  Child<Linear> out_proj;
  Index heads;
  double dropout;

 private:
  std::vector<Tensor> project(const std::array<Tensor, 3>& inputs) const;
};

}  // namespace pb
