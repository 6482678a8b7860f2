// The offsets of packed sequences.
#pragma once

#include <pullback/backends/cuda/runtime.h>
#include <pullback/core/tensor.h>

namespace pb::cuda {

/// The messages of one op's faults, which must outlive its kernels.
struct OffsetMessages {
  explicit OffsetMessages(const char* op_name);
  std::string start, order, end;
};

void check_offsets(Stream stream, const Tensor& cu_seqlens, Index tokens, const OffsetMessages& messages);

/// Makes the next synchronisation throw unless `op.cu_seqlens` is absent, or starts at 0, never decreases and stays
/// within `tokens`. The op's kernels run all the same, so they must be harmless whatever it holds.
template <class Op>
void check_offsets(Stream stream, const Op& op, Index tokens) {
  static const auto* const messages = new OffsetMessages(Op::op_name);
  if (op.cu_seqlens.defined()) check_offsets(stream, op.cu_seqlens, tokens, *messages);
}

/// Zeroes the tokens from the last offset on, in a dense float `result` [1, T, ...]. Either tensor may be undefined.
void clear_padding(Stream stream, const Tensor& cu_seqlens, const Buffer& result);

}  // namespace pb::cuda
