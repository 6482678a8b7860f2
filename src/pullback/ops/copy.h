// Differentiable copies: to another dtype, to another device, or just to new memory.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// y = x in `dtype`. Conversions to integers truncate and saturate, and NaN becomes 0. The VJP passes the cotangent
/// straight through the rounding.
struct Cast {
  In<"*S", any_dtype, strided> x;
  DType dtype = DType::fp32;
  Out<"*S", strided> y{};
  PB_OP("cast", x, dtype, y);
  static constexpr bool is_linear = true;

  void shapes(Dims& d) const { d.options.dtype = dtype; }
  void forward();
  void vjp();
  static void samples(Samples& s);
};

struct ToDevice {
  In<"*S", any_dtype, strided> x;
  Device device = Device::cpu;
  Out<"*S", strided> y{};
  PB_OP("to_device", x, device, y);
  static constexpr bool is_linear = true;

  void shapes(Dims& d) const { d.options.device = device; }
  void forward() { assign(y, x); }
  void vjp() { x.grad = y.grad.copy(x.options()); }
  static void samples(Samples& s) { s.test("S=3x5 device=cpu").exact(); }
};

struct Clone {
  In<"*S", any_dtype, strided> x;
  Out<"*S", strided> y{};
  PB_OP("clone", x, y);

  void forward() { assign(y, x); }
  void vjp() { x.grad = y.grad; }
  static void samples(Samples& s) { s.test("S=3x2x37").exact(); }
};

}  // namespace ops

/// Each returns x itself if nothing changes.
Tensor to(const Tensor& x, DType dtype, Location where = {});
Tensor to(const Tensor& x, Device device, Location where = {});
Tensor to(const Tensor& x, TensorOptions options, Location where = {});
/// x in at least fp32.
inline Tensor widened(const Tensor& x, Location where = {}) { return to(x, widened(x.dtype()), where); }

/// A dense copy.
Tensor clone(const Tensor& x, Location where = {});

}  // namespace pb
