// Class numbers as vectors.
#pragma once

#include <pullback/autograd/call.h>

namespace pb {
namespace ops {

/// y[n, k] = 1 if ids[n] = k, and 0 otherwise. An id outside [0, classes) is an error.
struct OneHot {
  In<"*N", DType::int32> ids;
  Index classes = 0;
  DType dtype = DType::fp32;
  Out<"*N K"> y{};
  PB_OP("one_hot", ids, classes, dtype, y);
  static constexpr bool native_fp32 = true;

  void shapes(Dims& d) const;
  void cpu();
  void cuda(Stream stream);
  static void samples(Samples& s);
};

}  // namespace ops

Tensor one_hot(const Tensor& ids, Index classes, DType dtype = DType::fp32, Location where = {});

}  // namespace pb
