// Writing by index, into a copy of x. Off `axis`, index has x's sizes. An index out of range is an error.
#pragma once

#include <pullback/ops/gather.h>

namespace pb {
namespace ops {

/// y = x, but y[i, index[i, j, k], k] = source[i, j, k] for axis 1, and likewise for the others. Where an index
/// repeats, the last j wins on every device, and only that element of source gets a gradient.
struct Scatter {
  In<"*X", any_dtype, strided> x;
  Index axis = -1;
  In<"*S", DType::int32, saved> index;
  In<"*S", any_dtype> source;
  Out<"*X"> y{};
  PB_OP("scatter", x, axis, index, source, y);
  static constexpr bool native_fp32 = true, is_linear = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

/// y = x, and then y[i, index[i, j, k], k] += source[i, j, k] for axis 1, and likewise for the others. The terms of a
/// repeated index add up in a fixed order, in at least fp32.
struct ScatterAdd {
  In<"*X", any_dtype, strided> x;
  Index axis = -1;
  In<"*S", DType::int32, saved> index;
  In<"*S", any_dtype> source;
  Out<"*X"> y{};
  PB_OP("scatter_add", x, axis, index, source, y);
  static constexpr bool native_fp32 = true, is_linear = true;

  /// What the terms are added in.
  DType sum_dtype() const { return is_float(x.dtype()) ? widened(x.dtype()) : DType::int64; }
  void shapes(Dims& /*d*/) const { Lookup::along(axis, x, index); }
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

/// `source` has the shape of `index` and the dtype of x, or is one number for all.
Tensor scatter(const Tensor& x, Axis axis, const Tensor& index, const Tensor& source, Location where = {});
Tensor scatter(const Tensor& x, Axis axis, const Tensor& index, double value, Location where = {});
Tensor scatter_add(const Tensor& x, Axis axis, const Tensor& index, const Tensor& source, Location where = {});

}  // namespace pb
