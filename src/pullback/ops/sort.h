// Ordering along one axis. NaN is the greatest value, and equal elements keep their order, on every device.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// y = x sorted along `axis`, and index = where each element was, so that y = gather(x, index). The sort is stable, and
/// NaN is the greatest value.
struct Sort {
  In<"*S", any_dtype> x;
  Index axis = -1;
  bool descending = false;
  Out<"*S"> y{};
  Out<"*S", DType::int64, held, saved> index{};
  PB_OP("sort", x, axis, descending, y, index);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

/// The first k elements that `sort` would give along `axis`: the greatest or, if not `largest`, the least. A tie goes
/// to the lower index.
struct Topk {
  In<"*S", any_dtype> x;
  Index k = -1, axis = -1;
  bool largest = true;
  Out<"*K"> y{};
  Out<"*K", DType::int64, held, saved> index{};
  PB_OP("topk", x, k, axis, largest, y, index);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  void vjp();
  static void samples(Samples& s);
};

}  // namespace ops

/// `const auto [values, indices] = topk(scores, 2);`
struct Sorted {
  Tensor values;
  Tensor indices;  ///< int64 positions along the axis.
};

Sorted sort(const Tensor& x, Axis axis = -1, bool descending = false, Location where = {});
Sorted topk(const Tensor& x, Index k, Axis axis = -1, bool largest = true, Location where = {});

/// The int64 numbers from 0 to `count` - 1, in a random order. It takes the next key of this thread's generator.
Tensor randperm(Index count, Device device = Device::cpu, Location where = {});

}  // namespace pb
