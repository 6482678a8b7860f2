// LoRA's skinny GEMMs with a large bf16 matrix G, in the one pass over memory that also copies or computes G.
#pragma once

#include <pullback/backends/cuda/gemm/batched_copy.h>
#include <pullback/ops/glu_activation.h>

namespace pb::cuda {

/// Higher ranks take passes of their own over G.
inline constexpr int most_fused_rank = 16;

/// Where G [M, C] comes from, with M > 0. All rows start on 16-byte boundaries, and C is a multiple of 8.
struct SkinnyInput {
  Tensor x;  ///< G itself; or, if `gated`, [M, 2 C], and G is swiglu of its halves.
  bool gated = false;
  GluActivation activation = GluActivation::silu;  ///< Or gelu_tanh.
  Tensor copy{};                                   ///< If defined, [M, C], which is set to G.
  Tensor cotangent{};  ///< If defined, that of a gated G. Then `gradient` is set to that of x.
  Tensor gradient{};
};

/// Two GEMMs of any rank R with the columns of G from `first`, of which either may be absent. The matrices with M rows
/// are padded with zeros to P columns, the next multiple of 8.
struct SkinnyGemm {
  Index first = 0, count = 0;
  /// `by_rows` [M, P] = scale G `right`, which is [count, R] and the transpose of a dense matrix. It may itself be
  /// dense if G is neither gated nor masked. `by_rows_copy` may be absent.
  Tensor right{}, by_rows{}, by_rows_copy{};
  float scale = 1;
  /// `by_cols`, fp32 [R, count] and dense or transposed, = `left`^T G, where `left` is [M, P].
  Tensor left{}, by_cols{};
  Tensor mask{};  ///< From `draw_mask`, of G as this item sees it. Only with one GEMM, and all of G's columns.
  /// If defined, dense [R, count], and mask(`left` `back`) counts as part of the cotangent. Only in a lone item with a
  /// mask, and with R up to `most_fused_rank`.
  Tensor back{};
  /// If defined, a matrix of M rows that is G to this item. Only if G is not gated, masked or copied.
  Tensor source{};

  Index rank() const { return right.defined() ? right.cols() : by_cols.size(0); }
};

/// The items of `all` have the same GEMMs, and all have a mask or none. If G is gated or copied, their columns are the
/// same or disjoint, and cover it, unless there are no items. Sums are in fp32. `overlapped` is launched during the
/// pass, and shares no target with it.
void skinny_gemm(Stream stream, const SkinnyInput& source, std::span<const SkinnyGemm> all,
                 const BatchedCopy& overlapped = {});

}  // namespace pb::cuda
