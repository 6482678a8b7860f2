// Reductions beyond sums and extremes. Each is over `axes`, or over all if there are none.
#pragma once

#include <pullback/ops/reduce.h>

namespace pb {
namespace ops {

/// y = sum((x - mean(x))^2) / (n - correction), for the n elements along `axes`. n must exceed `correction`.
struct Var {
  In<"...", saved> x;
  Shape axes;
  bool keep = false;
  double correction = 1;
  Out<"*R", strided> y{};
  PB_OP("var", x, axes, keep, correction, y);

  double divisor() const { return static_cast<double>(Reduction(x.shape(), axes).length) - correction; }
  void shapes(Dims& d) const;
  void cuda(Stream stream);
  void compose();
  void vjp();
  static void samples(Samples& s);
};

/// y = log(sum(exp(x))) over `axes`, with no overflow. It is -inf for no elements.
struct Logsumexp {
  In<"...", saved> x;
  Shape axes;
  bool keep = false;
  Out<"*R", strided, saved> y{};
  PB_OP("logsumexp", x, axes, keep, y);

  void shapes(Dims& d) const { d.axes("R") = Reduction(x.shape(), axes).result(keep); }
  void cuda(Stream stream);
  void compose();
  void vjp();
  static void samples(Samples& s);
};

/// y = the product of x over `axes`, and 1 for no elements. Integers and booleans give int64. Derivatives of every
/// order are right where x holds zeros.
struct Prod {
  In<"...", any_dtype, saved> x;
  Shape axes;
  bool keep = false;
  Out<"*R"> y{};
  PB_OP("prod", x, axes, keep, y);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  void compose();
  static void samples(Samples& s);
};

}  // namespace ops

/// A `correction` of 1 gives the unbiased estimate, and 0 the mean of the squared deviations.
Tensor var(const Tensor& x, const Axes& axes = {}, Keep keep = false, double correction = 1, Location where = {});
/// The square root of `var`. Where it is 0, so is its gradient.
Tensor stddev(const Tensor& x, const Axes& axes = {}, Keep keep = false, double correction = 1, Location where = {});
Tensor logsumexp(const Tensor& x, const Axes& axes = {}, Keep keep = false, Location where = {});
Tensor prod(const Tensor& x, const Axes& axes = {}, Keep keep = false, Location where = {});

/// As bool: whether some element is not zero, and whether none is zero.
Tensor any(const Tensor& x, const Axes& axes = {}, Keep keep = false, Location where = {});
Tensor all(const Tensor& x, const Axes& axes = {}, Keep keep = false, Location where = {});

}  // namespace pb
