// Joining, cutting and extending along one axis.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

struct Concat {
  InList<"...", any_dtype, strided> parts;
  Index axis = 0;
  Out<"*S", strided> y{};
  PB_OP("concat", parts, axis, y);
  static constexpr bool is_linear = true;

  void shapes(Dims& d) const;
  void forward();
  void vjp();
  static void samples(Samples& s);
};

/// Views of x with the given sizes, which must add up to the axis. Its VJP is one concatenation, where each of as many
/// slices would fill and add a whole tensor.
struct Split {
  In<"*S", any_dtype> x;
  std::vector<Index> sizes;
  Index axis = 0;
  OutList<"...", view_of<"x">, optional_grad, wide_grad> parts{};
  PB_OP("split", x, sizes, axis, parts);
  static constexpr bool is_linear = true;

  void shapes(Dims& d) const;
  void forward();
  void vjp();
  static void samples(Samples& s);
};

struct Pad {
  In<"*S", any_dtype, strided> x;
  Index axis = 0, before = 0, after = 0;
  double value = 0;
  Out<"*P", strided> y{};
  PB_OP("pad", x, axis, before, after, value, y);

  void shapes(Dims& d) const;
  void forward();
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

Tensor concat(const std::vector<Tensor>& parts, Axis axis, Location where = {});
std::vector<Tensor> split(const Tensor& x, const std::vector<Index>& sizes, Axis axis, Location where = {});
/// Adds `before` entries of `value` at the front of the axis, and `after` at its back.
Tensor pad(const Tensor& x, Axis axis, Index before, Index after, double value = 0, Location where = {});

}  // namespace pb
