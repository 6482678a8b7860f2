// The quintic Newton-Schulz iteration of Muon (Jordan et al., 2024), which `ttt` and the optimiser share. It keeps the
// singular vectors of a matrix whose norm is at most 1, and moves its singular values to about 1.
#pragma once

#include <pullback/ops/arithmetic.h>
#include <pullback/ops/matmul.h>

namespace pb::detail {

/// One step, X = alpha X + (beta S + gamma S S) X with S = X X^T. It commutes with a transpose, and costs less on a
/// wide matrix. `Algebra` has the functions `product` and `transposed` of a `Matrix`.
template <class Matrix, class Algebra>
class NewtonSchulzStep {
 public:
  static Matrix apply(const Matrix& x) { return alpha * x + Algebra::product(polynomial(outer(x, x)), x); }

  /// The gradient of `x`, from that of `apply(x)`.
  static Matrix vjp(const Matrix& x, const Matrix& d) {
    const Matrix s = outer(x, x), e = plus_transpose(outer(d, x));
    return alpha * d + Algebra::product(polynomial(s), d) +
           Algebra::product(beta * e + gamma * plus_transpose(Algebra::product(e, s)), x);
  }

 private:
  static constexpr double alpha = 3.4445, beta = -4.7750, gamma = 2.0315;

  static Matrix outer(const Matrix& a, const Matrix& b) { return Algebra::product(a, Algebra::transposed(b)); }
  static Matrix polynomial(const Matrix& s) { return beta * s + gamma * Algebra::product(s, s); }
  static Matrix plus_transpose(const Matrix& x) { return x + Algebra::transposed(x); }
};

/// Of tensors [..., rows, columns] that no tape tracks.
struct TensorAlgebra {
  static Tensor product(const Tensor& a, const Tensor& b) { return matmul(a, b); }
  static Tensor transposed(const Tensor& x) { return x.transposed(); }
};
using TensorNewtonSchulzStep = NewtonSchulzStep<Tensor, TensorAlgebra>;

}  // namespace pb::detail
