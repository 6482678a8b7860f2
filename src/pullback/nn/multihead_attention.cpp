#include <pullback/autograd/call_site.h>
#include <pullback/nn/init.h>
#include <pullback/nn/multihead_attention.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/view.h>

namespace pb {

MultiheadAttention::MultiheadAttention(Index width, Index heads, TensorOptions options,
                                       const MultiheadAttentionOptions& layer, Location where)
    : heads(heads), dropout(layer.dropout) {
  detail::called_at(where, [&] {
    require(width > 0 && heads > 0 && width % heads == 0,
            "MultiheadAttention: width must be a positive multiple of heads, got ", width, " and ", heads);
    require(dropout >= 0 && dropout <= 1, "MultiheadAttention: dropout must be between 0 and 1, got ", dropout);
    const Index key_width = layer.key_width.value_or(width), value_width = layer.value_width.value_or(width);
    const bool is_packed = key_width == width && value_width == width;
    const auto matrix = [&](const char* name, bool exists, const Shape& shape) {
      const Tensor weight = exists ? empty(shape, options) : Tensor();
      if (exists) xavier_uniform_(weight);
      return optional_parameter(name, weight);
    };
    in_proj_weight = matrix("in_proj_weight", is_packed, {3 * width, width});
    q_proj_weight = matrix("q_proj_weight", !is_packed, {width, width});
    k_proj_weight = matrix("k_proj_weight", !is_packed, {width, key_width});
    v_proj_weight = matrix("v_proj_weight", !is_packed, {width, value_width});
    in_proj_bias = optional_parameter("in_proj_bias", layer.bias ? zeros({3 * width}, options) : Tensor());
    out_proj = child("out_proj", Linear(width, width, options, {.bias = layer.bias}));
  });
}

Tensor MultiheadAttention::operator()(const Located& x, const AttentionOptions& options) const {
  return (*this)(x, x, x, options);
}

Tensor MultiheadAttention::operator()(const Located& query, const Tensor& key, const Tensor& value,
                                      const AttentionOptions& options) const {
  return detail::called_at(query.where, [&] {
    require(options.dropout == 0, "MultiheadAttention: give dropout to the constructor, so that it follows the mode");
    std::vector<Tensor> qkv = project({query, key, value});
    for (Tensor& part : qkv) part = reshape(part, {part.size(0), part.size(1), heads, part.cols() / heads});
    AttentionOptions with_dropout = options;
    with_dropout.dropout = is_training() ? dropout : 0;
    return out_proj(reshape(attention(qkv[0], qkv[1], qkv[2], with_dropout), query.shape()));
  });
}

std::vector<Tensor> MultiheadAttention::project(const std::array<Tensor, 3>& inputs) const {
  constexpr std::array names{"query", "key", "value"};
  const bool is_packed = in_proj_weight.defined();
  std::vector<Tensor> weights{q_proj_weight, k_proj_weight, v_proj_weight};
  for (int i = 0; i < 3; ++i) {
    const Index columns = (is_packed ? in_proj_weight : weights[i]).cols();
    require(inputs[i].defined() && inputs[i].rank() == 3 && inputs[i].cols() == columns,
            "MultiheadAttention: ", names[i], " must have shape [batch, tokens, ", columns, "], got ", inputs[i]);
  }
  const std::vector<Index> thirds(3, inputs[0].cols());
  if (is_packed && inputs[0].is(inputs[1]) && inputs[0].is(inputs[2])) {
    return split(linear(inputs[0], in_proj_weight, in_proj_bias), thirds, -1);
  }
  if (is_packed) weights = split(in_proj_weight, thirds, 0);
  const std::vector<Tensor> biases = in_proj_bias.defined() ? split(in_proj_bias, thirds, 0) : std::vector<Tensor>(3);
  std::vector<Tensor> projected(3);
  for (int i = 0; i < 3; ++i) projected[i] = linear(inputs[i], weights[i], biases[i]);
  return projected;
}

}  // namespace pb
