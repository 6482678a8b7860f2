// Attention's VJP made of ops, for higher derivatives. Unlike the kernels, it holds all the scores.
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/concat.h>
#include <pullback/ops/copy.h>
#include <pullback/ops/cumsum.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/softmax.h>
#include <pullback/ops/view.h>

#include <cmath>

namespace pb::ops {
namespace {

/// The weights [B, Hq, Tq, Tk] that `settings` gives to equal scores: its output, when the values are the identity.
/// So masking and dropout are defined by the kernels alone.
Tensor even_weights(const Attention& op, Attention settings) {
  const TensorOptions wide = op.q.options(widened(op.q.dtype()));
  const Index keys = op.k.size(1);
  settings.q = zeros(op.q.shape().slice(0, 3) + Shape{1}, wide);
  settings.k = zeros({op.k.size(0), keys, 1, 1}, wide);
  const Tensor positions = cumsum(ones({keys}, op.q.options(DType::int32)), 0);
  std::vector<Tensor> parts{zeros(op.q.shape().slice(0, 3) + Shape{0}, wide)};
  for (Index first = 0; first < keys; first += Attention::max_head_size) {
    const Tensor chosen = slice(positions, 0, first, first + Attention::max_head_size);
    const Tensor identity = to(reshape(positions, {keys, 1, 1}) == chosen, wide.dtype);
    settings.v = broadcast_to(identity, {op.k.size(0), keys, 1, chosen.numel()});
    parts.push_back(call(settings).o);
  }
  return transpose(concat(parts, -1), 1, 2);
}

}  // namespace

void Attention::vjp() {
  const Index group = q.size(2) / k.size(2), keys = k.size(1);
  Tensor is_token;
  if (cu_seqlens.defined()) {
    const Tensor one = ones({1, keys, 1, 1}, q.options());
    is_token = call(Attention{one, one, one, cu_seqlens}).o > 0;
  }
  // [B, T, H, D] as [B, Hkv, H / Hkv, T, D], with zeros for the padding.
  const auto by_head = [&](const Tensor& x) {
    const Tensor clean = is_token.defined() ? where(is_token, widened(x), 0) : widened(x);
    return reshape(transpose(clean, 1, 2), {x.size(0), k.size(2), x.size(2) / k.size(2), x.size(1), x.size(3)});
  };
  const auto set_gradient = [&](Field& x, const Tensor& heads) {
    const Tensor summed = x.size(2) == q.size(2) ? heads : sum(heads, 2);
    x.grad = transpose(reshape(summed, {x.size(0), x.size(2), x.size(1), x.size(3)}), 1, 2);
  };
  const auto grouped = [&](const Tensor& x) { return reshape(x, {q.size(0), k.size(2), group, q.size(1), keys}); };
  const Tensor queries = by_head(q), all_keys = by_head(k), g = by_head(o.grad);

  Tensor scores = reshape(matmul(queries, transpose(all_keys)), score_shape()) * score_scale();
  Tensor seen = even_weights(*this, {.cu_seqlens = cu_seqlens, .causal = causal, .window = window, .mask = mask}) > 0;
  if (bias.defined()) {
    seen = where(seen, bias > -1e7, seen);
    scores = scores + bias;
  }
  // One more score takes the sink's share, or all the weight of a query that sees nothing.
  Tensor last = to(where(sum(seen, -1, true) > 0, -HUGE_VAL, 0.0), scores.dtype());
  if (sinks.defined()) last = where(last == 0, 0, reshape(sinks, {sinks.numel(), 1, 1}));
  const std::vector<Tensor> shares = split(softmax(concat({where(seen, scores, -HUGE_VAL), last}, -1)), {keys, 1}, -1);

  Tensor weights = shares[0];
  if (dropout > 0) weights = weights * (even_weights(*this, {.key = key, .dropout = dropout}) * keys);
  const Tensor weighted = weights * reshape(matmul(g, transpose(by_head(v))), score_shape());
  const Tensor total = sum(weighted, -1, true), of_scores = weighted - shares[0] * total;

  if (q.wants_grad()) set_gradient(q, matmul(grouped(of_scores), all_keys) * score_scale());
  if (k.wants_grad()) set_gradient(k, matmul(transpose(grouped(of_scores)), queries) * score_scale());
  if (v.wants_grad()) set_gradient(v, matmul(transpose(grouped(weights)), g));
  if (bias.wants_grad()) bias.grad = sum_to(of_scores, bias.shape());
  if (sinks.wants_grad()) sinks.grad = -sum(shares[1] * total, {0, 2, 3});
}

}  // namespace pb::ops
