#include <pullback/ops/ttt.h>

namespace pb {
namespace ops {
namespace {

constexpr Index max_width = 1 << 28;  // so that four rows of weights side by side fit an int

}  // namespace

bool Ttt::wants_any_grad() const {
  return std::ranges::any_of(token_inputs(), &Field::wants_grad) ||
         std::ranges::any_of(shared_inputs(), &Field::wants_grad);
}

void Ttt::shapes(Dims& d) const {
  require(d["d"] > 0, "q, k and v must have at least one channel, got ", q);
  require(d["dh"] > 0, "w0, w1 and w2 must have at least one hidden unit, got w0: ", w0);
  require(std::max(d["d"], d["dh"]) <= max_width, "w0, w1 and w2 can have at most ", max_width,
          " rows and columns, got w0: ", w0);
  require(chunk_size >= 1, "chunk_size must be at least 1, got ", chunk_size);
  require(muon_steps >= 0 && muon_steps <= max_muon_steps, "muon_steps must be 0 to ", max_muon_steps, ", got ",
          muon_steps);
  const std::array<std::pair<const char*, bool>, 5> parts{{{"ctx_k", ctx_k.defined()},
                                                           {"ctx_v", ctx_v.defined()},
                                                           {"ctx_lr0", ctx_lr0.defined()},
                                                           {"ctx_lr1", ctx_lr1.defined()},
                                                           {"ctx_lr2", ctx_lr2.defined()}}};
  const bool any = std::ranges::any_of(parts, [](const auto& part) { return part.second; });
  for (const auto& [name, present] : parts) {
    require(present || !any, name, " is missing: a context needs ctx_k, ctx_v, ctx_lr0, ctx_lr1 and ctx_lr2");
  }
  if (cu_seqlens.defined()) {
    require(d["Offsets"] > 0, "cu_seqlens must start at 0, but it is empty");
    require(std::max(d["L"], sequences()) < max_packed_length, "cu_seqlens needs fewer than ", max_packed_length,
            " tokens and sequences, got q: ", q, " and cu_seqlens: ", cu_seqlens);
  }
  d["S"] = sequences() * d["B"];
}

}  // namespace ops

TttResult ttt(const Tensor& q, const Tensor& k, const Tensor& v, const TttWeights& weights, const TttRates& rates,
              const TttOptions& options, Location where) {
  const auto& [context, chunk_size, muon_steps, causal, cu_seqlens] = options;
  const auto op = call(
      ops::Ttt{q, k, v, weights.w0, weights.w1, weights.w2, rates.lr0, rates.lr1, rates.lr2, context.k, context.v,
               context.rates.lr0, context.rates.lr1, context.rates.lr2, chunk_size, muon_steps, causal, cu_seqlens},
      where);
  return {op.o, {op.w0_out, op.w1_out, op.w2_out}};
}

}  // namespace pb
