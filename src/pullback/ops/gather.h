// Reading by index. An index out of range is an error, and the gradients of a repeated one add up in a fixed order.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// How kernels see an op that reads or writes by index: ids [outer, picks, inner] choose along the second axis of
/// [outer, length, inner, width].
struct Lookup {
  Index length = 0, picks = 0, inner = 1, width = 1;

  /// For single elements along `axis` of x. Throws unless `index` has the sizes of x on the other axes.
  static Lookup along(Index axis, const Tensor& x, const Tensor& index);

  /// The row of `width` elements that is chosen by `id`, the entry at `position` in ids.
  PB_HOST_DEVICE Index row(Index position, Index id) const {
    return (position / (picks * inner) * length + id) * inner + position % inner;
  }
};

/// y[i, j, k] = x[i, index[i, j, k], k] for axis 1, and likewise for the others. Off `axis`, index has x's sizes.
struct Gather {
  In<"...", any_dtype, wide_grad> x;
  Index axis = -1;
  In<"*S", DType::int32, saved> index;
  Out<"*S"> y{};
  PB_OP("gather", x, axis, index, y);
  static constexpr bool native_fp32 = true, is_linear = true;

  Lookup lookup() const { return Lookup::along(axis, x, index); }
  void shapes(Dims& /*d*/) const { lookup(); }
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

/// y[i, j, k] = x[i, index[j], k] for axis 1, and likewise for the others.
struct IndexSelect {
  In<"*S", any_dtype, wide_grad> x;
  Index axis = 0;
  In<"K", DType::int32, saved> index;
  Out<"*R"> y{};
  PB_OP("index_select", x, axis, index, y);
  static constexpr bool native_fp32 = true, is_linear = true;

  Lookup lookup() const;
  /// `index`, once for each entry of the axes before `axis`.
  Tensor ids() const;
  void shapes(Dims& d) const;
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

/// y[n] = weight[ids[n]].
struct Embedding {
  In<"V D", wide_grad> weight;
  In<"*N", DType::int32, saved> ids;
  Out<"*N D"> y{};
  PB_OP("embedding", weight, ids, y);
  static constexpr bool native_fp32 = true, is_linear = true;

  Lookup lookup() const { return {.length = weight.size(0), .picks = ids.numel(), .width = weight.size(1)}; }
  void cpu();
  void cpu_vjp();
  void cuda(Stream stream);
  void cuda_vjp(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

Tensor gather(const Tensor& x, Axis axis, const Tensor& index, Location where = {});
Tensor index_select(const Tensor& x, Axis axis, const Tensor& index, Location where = {});
Tensor embedding(const Tensor& weight, const Tensor& ids, Location where = {});

}  // namespace pb
