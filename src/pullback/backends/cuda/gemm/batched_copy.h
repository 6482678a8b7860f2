// Many copies of matrices in one launch, dequantising those in NF4. They lay out the right operand of a GEMM.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/ops/nf4.h>

namespace pb::cuda {

/// The targets are matrices of one dtype, whose rows start on 16-byte boundaries and hold a multiple of 8 elements,
/// below 2^33. Sources are dense and aligned. They and the targets must live until `launch`.
class BatchedCopy {
 public:
  /// Rows of `from` that are shorter than those of `to` are padded with zeros.
  void copy(const Tensor& to, const Tensor& from) { add(to, from.address(), nullptr, 0, from.cols()); }
  void copy(const Tensor& to, const Nf4Tensor& from);
  void zero(const Tensor& to) { add(to, nullptr); }

  /// With `overlap`, it overlaps the kernel ahead, which must touch no target and write no source, and must call
  /// `await_previous` before `admit_next`.
  void launch(Stream stream, bool overlap = false) const;

  struct Piece {
    void* to;
    const void* from;     // null for zeros
    const float* absmax;  // null unless `from` is packed
    Index stride, packs, first_block;
    unsigned row_packs;
    int block_bits;
    int short_cols;  // of a source that needs padding; else 0
  };

 private:
  void add(const Tensor& to, const void* from, const float* absmax = nullptr, int block_bits = 0,
           Index source_cols = 0);

  std::vector<Piece> pieces_;
  DType dtype_ = DType::bf16;
};

}  // namespace pb::cuda
