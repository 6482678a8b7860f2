#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// y[i] = x[0] + ... + x[i] along `axis`; with `reverse`, x[i] + ... + x[last]. Integers and booleans give int64.
struct Cumsum {
  In<"*S", any_dtype> x;
  Index axis = -1;
  bool reverse = false;
  Out<"*S"> y{};
  PB_OP("cumsum", x, axis, reverse, y);

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

Tensor cumsum(const Tensor& x, Axis axis, Location where = {});

}  // namespace pb
