#include <pullback/backends/cuda/kit/offsets.h>

#include <pullback/backends/cuda/launch.cuh>

namespace pb::cuda {
namespace {

__global__ void find_bad_offsets(const int* offsets, Index count, Index tokens, Fault start, Fault order, Fault end) {
  const Index i = thread_index();
  if (i >= count) return;
  if (i == 0 && offsets[0] != 0) {
    start.report(offsets[0], 0);
  } else if (i > 0 && offsets[i] < offsets[i - 1]) {
    order.report(offsets[i], offsets[i - 1]);
  } else if (offsets[i] > tokens) {
    end.report(offsets[i], tokens);
  }
}

template <class T>
__global__ void clear_tokens(T* data, const int* first_token, Index rows, Index width, Index count) {
  const Index first = std::max(*first_token, 0) * width, step = Index{gridDim.x} * blockDim.x;
  for (Index i = first + thread_index(); i < count; i += step) {
    for (Index row = 0; row < rows; ++row) data[row * count + i] = convert<T>(0.0F);
  }
}

}  // namespace

OffsetMessages::OffsetMessages(const char* op_name)
    : start(text(op_name, ": cu_seqlens must start at 0, got {0}")),
      order(text(op_name, ": cu_seqlens must never decrease, got {0} after {1}")),
      end(text(op_name, ": cu_seqlens holds {0}, but there are only {1} tokens")) {}

void check_offsets(Stream stream, const Tensor& cu_seqlens, Index tokens, const OffsetMessages& messages) {
  launch(find_bad_offsets, per_item(cu_seqlens.numel()), stream, cu_seqlens.data<int>(), cu_seqlens.numel(), tokens,
         fault(messages.start.c_str()), fault(messages.order.c_str()), fault(messages.end.c_str()));
}

void clear_padding(Stream stream, const Tensor& cu_seqlens, const Buffer& result) {
  if (!cu_seqlens.defined() || !result.defined() || result.numel() == 0) return;
  const Index rows = result.size(0), count = result.numel() / rows;
  with_float(result.dtype(), [&]<class T>() {
    launch(clear_tokens<T>, {4 * Index{sm_count()}}, stream, result.data<T>(),
           cu_seqlens.data<int>() + cu_seqlens.numel() - 1, rows, count / result.size(1), count);
  });
}

}  // namespace pb::cuda
