#pragma once

#include <pullback/ops/arithmetic.h>
#include <pullback/ops/reduce.h>
#include <pullback/ops/unary.h>

#include <cmath>

/// y = x + sin(alpha x)^2 / alpha, with one alpha for each channel (Ziyin et al., 2020).
struct Snake {
  pb::In<"*N D", pb::saved> x;
  pb::In<"D", pb::saved> alpha;
  double eps = 1e-9;
  pb::Out<"*N D"> y{};
  PB_OP("snake", x, alpha, eps, y);

  void shapes(pb::Dims&) const { pb::require(eps >= 0, "eps must not be negative, got ", eps); }

  void cpu() {  // every float tensor is dense fp64 here
    for (pb::Index r = 0; r < x.rows(); ++r) {
      for (pb::Index c = 0; c < x.cols(); ++c) {
        const double a = alpha.row(0)[c], s = std::sin(a * x.row(r)[c]);
        y.row(r)[c] = x.row(r)[c] + s * s / (a + eps);
      }
    }
  }

  void cuda(pb::Stream stream);  // optional

  void vjp() {  // made of ops, so it runs on any device
    const pb::Tensor inverse = 1 / (alpha + eps), slope = sin(2 * alpha * x) * inverse;
    if (x.wants_grad()) x.grad = y.grad * (1 + alpha * slope);
    if (alpha.wants_grad()) alpha.grad = sum_to(y.grad * (x * slope - square(sin(alpha * x) * inverse)), alpha.shape());
  }

  static void samples(pb::Samples& s) {
    s.fill([](pb::Draw& d) { d.uniform("alpha", 0.5, 2); });
    s.test("N=2x3 D=7");
    s.test("N=5 D=130 eps=0.1");
    s.refuses("N=1 D=1 eps=-1", "eps");
    s.bench("snake", "N=32768 D=4096");
  }
};

inline pb::Tensor snake(const pb::Tensor& x, const pb::Tensor& alpha, pb::Location where = {}) {
  return pb::call(Snake{.x = x, .alpha = alpha}, where).y;
}
