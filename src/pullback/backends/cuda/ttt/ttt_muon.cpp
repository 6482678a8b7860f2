#include <pullback/backends/cuda/ttt/ttt_muon.h>
#include <pullback/ops/arithmetic.h>
#include <pullback/ops/matmul.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/ttt.h>
#include <pullback/ops/unary.h>

namespace pb::cuda::fast_weights {
namespace {

constexpr double alpha = ops::Ttt::muon_alpha, beta = ops::Ttt::muon_beta, gamma = ops::Ttt::muon_gamma;

Tensor polynomial(const Tensor& s) { return beta * s + gamma * matmul(s, s); }
Tensor plus_transpose(const Tensor& x) { return x + x.transposed(); }

}  // namespace

NewtonSchulz::NewtonSchulz(const Tensor& u, Index steps) : tall_(u.size(1) > u.size(2)) {
  iterates_.push_back(oriented(u / (sqrt(sum(square(u), {1, 2}, true)) + ops::Ttt::update_eps)));
  for (Index i = 0; i < steps; ++i) {
    const Tensor x = iterates_.back();
    iterates_.push_back(alpha * x + matmul(polynomial(matmul(x, x.transposed())), x));
  }
}

Tensor NewtonSchulz::vjp(const Tensor& d_result) const {
  Tensor d = oriented(d_result);
  for (auto x = iterates_.rbegin() + 1; x != iterates_.rend(); ++x) {
    const Tensor s = matmul(*x, x->transposed()), e = plus_transpose(matmul(d, x->transposed()));
    d = alpha * d + matmul(polynomial(s), d) + matmul(beta * e + gamma * plus_transpose(matmul(e, s)), *x);
  }
  return oriented(d);
}

}  // namespace pb::cuda::fast_weights
