#include <pullback/backends/cuda/ttt/ttt_muon.h>
#include <pullback/backends/newton_schulz.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/ttt.h>
#include <pullback/ops/unary.h>

namespace pb::cuda::fast_weights {

using MuonStep = pb::detail::TensorNewtonSchulzStep;

NewtonSchulz::NewtonSchulz(const Tensor& u, Index steps) : tall_(u.size(1) > u.size(2)) {
  iterates_.push_back(oriented(u / (sqrt(sum(square(u), {1, 2}, true)) + ops::Ttt::update_eps)));
  for (Index i = 0; i < steps; ++i) iterates_.push_back(MuonStep::apply(iterates_.back()));
}

Tensor NewtonSchulz::vjp(const Tensor& d_result) const {
  Tensor d = oriented(d_result);
  for (auto x = iterates_.rbegin() + 1; x != iterates_.rend(); ++x) d = MuonStep::vjp(*x, d);
  return oriented(d);
}

}  // namespace pb::cuda::fast_weights
