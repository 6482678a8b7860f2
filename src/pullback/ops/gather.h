// Reading by index. An index out of range is an error, and the gradients of a repeated one add up in a fixed order.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// How kernels see both ops: ids [outer, picks, inner] choose along the second axis of [outer, length, inner, width].
struct Lookup {
  Index length = 0, picks = 0, inner = 1, width = 1;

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

  Lookup lookup() const;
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
Tensor embedding(const Tensor& weight, const Tensor& ids, Location where = {});

}  // namespace pb
