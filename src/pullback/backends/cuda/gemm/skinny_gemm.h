// LoRA's skinny GEMMs with a large bf16 matrix G, in the one pass over memory that also copies or computes G.
#pragma once

#include <pullback/backends/cuda/gemm/batched_copy.h>

namespace pb::cuda {

/// Where G [M, C] comes from, with M > 0. All rows start on 16-byte boundaries, and C is a multiple of 8.
struct SkinnyInput {
  Tensor x;  ///< G itself; or, if `gated`, [M, 2 C], and G is swiglu of its halves.
  bool gated = false;
  Tensor copy{};       ///< If defined, [M, C], which is set to G.
  Tensor cotangent{};  ///< If defined, that of a gated G. Then `gradient` is set to that of x.
  Tensor gradient{};
};

/// Two products with the columns of G from `first`, of which either may be absent. R is a multiple of 8.
struct SkinnyGemm {
  Index first = 0, count = 0;
  /// `by_rows` [M, R] = scale G `right`, which is [count, R]: dense if `left` is given, and otherwise the transpose of
  /// a dense matrix. `by_rows_copy` may be absent.
  Tensor right{}, by_rows{}, by_rows_copy{};
  float scale = 1;
  /// `by_cols`, fp32 [R, count] with any strides, = `left`^T G, where `left` is [M, R].
  Tensor left{}, by_cols{};
};

/// The items of `all` have the same products, and either the same columns, or columns that follow one another. Together
/// they cover G, unless there are none. Sums are in fp32, in a fixed order. `overlapped` is launched during the pass,
/// and shares no target with it.
void skinny_gemm(Stream stream, const SkinnyInput& source, std::span<const SkinnyGemm> all,
                 const BatchedCopy& overlapped = {});

}  // namespace pb::cuda
