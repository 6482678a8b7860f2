#include <pullback/check/flop.h>
#include <pullback/ops/attention.h>
#include <pullback/ops/conv.h>
#include <pullback/ops/cross_entropy.h>
#include <pullback/ops/gated_attention.h>
#include <pullback/ops/gated_kda.h>
#include <pullback/ops/kda.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/mla_attention.h>
#include <pullback/ops/nsa.h>
#include <pullback/ops/ttt.h>

namespace pb {
namespace {

double real(Index count) { return static_cast<double>(count); }

/// The VJP of a product is two products.
Flop products(double forward) { return {forward, 2 * forward}; }

/// The pairs that `tokens` queries make with the keys before them, if each sees `most` at most.
double causal_pairs(Index tokens, Index most) {
  const double all = real(std::max<Index>(tokens, 0)), seen = std::min(all, real(most));
  return all * seen - seen * seen / 2;
}

/// Two products forward and five backward.
template <class Op>
Flop attending(const Op& op, Index keys) {
  if (op.cu_seqlens.defined()) return {};
  const Index queries = op.q.size(1), reach = op.window > 0 ? std::min(op.window, keys) : keys;
  const double per_head = op.causal ? causal_pairs(keys, reach) - causal_pairs(keys - queries, reach)
                                    : real(queries * std::min(2 * reach - 1, keys));
  const double pairs = 2 * per_head * real(op.q.size(0) * op.q.size(2));
  return {pairs * real(op.q.cols() + op.o.cols()), pairs * real(3 * op.q.cols() + 2 * op.o.cols())};
}

/// The chunkwise form, with chunks of 64 tokens.
Flop delta_rule(const Tensor& k, const Tensor& v) {
  constexpr Index chunk = 64;
  return products(real(v.rows()) * real(6 * k.cols() * v.cols() + chunk * (2 * k.cols() + v.cols() + chunk)));
}

double pooled_pairs(const Tensor& q, Index block_size) { return causal_pairs(q.size(1), q.size(1)) / real(block_size); }

/// A query sees half of its own block.
Flop sparse(const ops::Nsa& op) {
  if (op.cu_seqlens.defined()) return {};
  const Index tokens = op.q.size(1), block = std::min(op.block_size, tokens);
  const double pairs = pooled_pairs(op.q, op.block_size) + causal_pairs(tokens, op.window) +
                       causal_pairs(tokens, std::max<Index>(op.block_idx.cols() * block - block / 2, 0));
  const double forward = 4 * pairs * real(op.q.size(0) * op.q.size(2) * op.q.cols());
  return {forward, 2.5 * forward};
}

/// Calls `count` if the call is an `Op`.
template <class Op, class Count>
void when(OpRef call, Flop& result, const Count& count) {
  if (call.def().type && *call.def().type == typeid(Op)) {
    result = count(*static_cast<const Op*>(call.object()));
  }
}

}  // namespace

Flop flop_of(OpRef call) {
  using namespace ops;
  Flop flop;
  when<Matmul>(call, flop, [](const auto& op) { return products(2 * real(op.y.numel()) * real(op.a.cols())); });
  when<Linear>(call, flop, [](const auto& op) { return products(2 * real(op.y.numel()) * real(op.x.cols())); });
  when<LinearCrossEntropy>(call, flop, [](const auto& op) {  // the forward makes the gradients too
    return Flop{6 * real(op.x.rows()) * real(op.weight.numel())};
  });
  when<Conv2d>(call, flop, [](const auto& op) {
    return products(2 * real(op.y.numel()) * real(op.weight.shape().slice(1, 4).numel()));
  });
  when<Attention>(call, flop, [](const auto& op) { return attending(op, op.k.size(1)); });
  when<GatedAttention>(call, flop, [](const auto& op) { return attending(op, op.k.size(1)); });
  when<MlaAttention>(call, flop, [](const auto& op) { return attending(op, op.kv_latent.size(1)); });
  when<Kda>(call, flop, [](const auto& op) { return delta_rule(op.k, op.v); });
  when<GatedKda>(call, flop, [](const auto& op) { return delta_rule(op.k, op.v); });
  when<Nsa>(call, flop, sparse);
  when<NsaSelect>(call, flop, [](const auto& op) {
    if (op.cu_seqlens.defined()) return Flop{};
    return Flop{2 * pooled_pairs(op.q, op.block_size) * real(op.q.size(0) * op.q.size(2) * op.q.cols())};
  });
  when<Ttt>(call, flop, [](const auto& op) {  // six products to update, and three to apply
    return products(2 * real(op.w0.numel()) * real(9 * op.q.size(1) + 6 * op.context_length()));
  });
  return flop;
}

}  // namespace pb
